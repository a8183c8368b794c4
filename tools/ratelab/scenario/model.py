"""A scenario: a lab, its rules and routes, traffic, faults and expectations."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, PrivateAttr, WithJsonSchema

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.rules import RuleSet, parse_domain, read_rule_documents
from ratelab.scenario.expect import Expect
from ratelab.scenario.faults import Fault
from ratelab.scenario.routes import Route, expand_routes
from ratelab.scenario.stack import LabSettings, TargetSettings
from ratelab.scenario.traffic import Traffic, TrafficClass
from ratelab.scenario.units import Duration, Section
from ratelab.yaml_document import Map, Node, Seq, Text, dump_yaml


def _load_rule_documents(node: Node) -> list[Node]:
    """A path is relative to the file that contains it."""
    if isinstance(node, Text):
        return [*read_rule_documents(Path(node.where.rpartition(":")[0]).parent / Path(node).expanduser())]
    if isinstance(node, Map):
        return [node]
    if not node:
        raise ValueError("the list is empty; expected at least one domain or file")
    return [document for item in node for document in _load_rule_documents(item)]


RuleDocuments = Annotated[
    list[Any],
    PlainValidator(_load_rule_documents),
    PlainSerializer(len),  # `dump_resolved` writes the nodes, which keeps their quoting.
    WithJsonSchema({"type": ["object", "array", "string"]}),
]
ConfigSource = Annotated[
    EnvoyConfig,
    PlainValidator(lambda config: config),  # `loading` has read it.
    PlainSerializer(lambda config: config.json_text),  # One string parses far faster than a tree.
    WithJsonSchema({"type": "string"}),
]


class RuleSource(Section):
    rules: RuleDocuments
    """One domain in envoyproxy/ratelimit's format, a file path relative to the scenario, or a list of either."""

    @cached_property
    def ruleset(self) -> RuleSet:
        return RuleSet(map(parse_domain, self.rules))

    @cached_property
    def rule_files(self) -> dict[str, str]:
        """The text of each domain's rule file, by domain."""
        return {str(domain["domain"]): dump_yaml(domain) for domain in self.rules}


class Activation(RuleSource):
    at: Duration
    """The time from the start of the load."""


class ScenarioSource(NamedTuple):
    document: Map
    overrides: Sequence[str]
    resolved: Map
    """The document with the defaults and overrides applied."""


class Scenario(RuleSource):
    format: Annotated[Literal[1], BeforeValidator(int)] = 1
    """The version of this schema."""
    name: str = "scenario"
    """The name in reports and under `runs/`. A file's default is its name without the suffix."""
    description: str = ""
    """One sentence for the report."""
    steps: bool = False
    """Run the eight steps before the load, if the lab can give their results."""
    lab: LabSettings = LabSettings()
    target: TargetSettings | None = None
    """How your own deployment responds. Used only with `--target`. Without it, these settings are unknown."""
    envoy: ConfigSource | None = None
    """The path of your own Envoy config or config dump, which each proxy runs."""
    drop_filters: list[str] = []
    """The names of the filters of `envoy` that the lab removes."""
    routes: list[Route] = []
    """Instead of `envoy`: the routes of the lab's own listener, in matching order."""
    traffic: Traffic
    faults: list[Fault] = []
    """The faults to inject."""
    activate: Activation | None = None
    """Other rules, rolled out under load."""
    expect: Expect = Expect()
    left_out: dict[str, str] = {}
    """Limits that derived traffic omits, with the reason. Any entry makes the run inconclusive."""
    variants: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Any] = {}
    """Named sets of overrides, such as `{three: {lab.proxies: 3}}`, that run sequentially."""

    _source: ScenarioSource = PrivateAttr()

    @cached_property
    def ruleset(self) -> RuleSet:
        return self._parse_rules(self.rules)

    @cached_property
    def domain(self) -> str:
        """The default domain of a route."""
        return next(iter(self.ruleset.domains))

    @cached_property
    def config(self) -> EnvoyConfig:
        """`envoy`, or the config that `routes` stands for."""
        return self.envoy or expand_routes(self.routes, self.domain, self.lab, partial(self.locate_setting, "routes"))

    @cached_property
    def rulesets(self) -> list[RuleSet]:
        """The initial rules, and those of `activate`."""
        return [self.ruleset, *([self._parse_rules(self.activate.rules)] if self.activate else [])]

    def _parse_rules(self, documents: list[Any]) -> RuleSet:
        has_calendar_months = self.lab.is_enabled("USE_CALENDAR_MONTH_RATE_LIMIT")
        return RuleSet(parse_domain(document, has_calendar_months) for document in documents)

    def get_route_domain(self, route: Route) -> str:
        return route.domain or self.domain

    def locate_setting(self, *keys: str | int) -> str:
        """The file and line of a setting, or of the nearest enclosing section."""
        return locate_node(self._source.resolved, keys)

    def replace_mix(self, mix: dict[str, TrafficClass]) -> Self:
        return self.model_copy(update={"traffic": self.traffic.model_copy(update={"mix": mix})})

    def replace_config(self, config: EnvoyConfig) -> Self:
        """The failure settings of `lab` become those of `config`."""
        lab = self.lab.model_copy(update=config.lab_settings)
        scenario = self.model_copy(update={"envoy": config, "routes": [], "lab": lab})
        vars(scenario).pop("config", None)
        return scenario

    def dump_resolved(self) -> str:
        """YAML with every setting, and with the rules instead of their file paths."""
        excluded = {"variants", "rules", "drop_filters", "routes" if self.envoy else "envoy"}
        settings = self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=excluded)
        settings["rules"] = self.rules
        if self.activate:
            settings["activate"]["rules"] = self.activate.rules
        if self.variants:
            settings["variants"] = self.variants
        return dump_yaml(settings)


def locate_node(node: Node, keys: tuple[str | int, ...]) -> str:
    for key in keys:
        if isinstance(node, Map) and key in node:
            node = node[str(key)]
        elif isinstance(node, Seq) and isinstance(key, int) and key < len(node):
            node = node[key]
    return node.where

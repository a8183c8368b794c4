"""Identifies rule files, scenarios and Envoy configs by their content, and checks them against each other."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ratelab.envoy.review import lint_scenarios
from ratelab.envoy.validation import validate_config
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.sources import find_envoy_config, read_config_documents
from ratelab.envoy_config.unsupported import reject_unsupported_listeners
from ratelab.errors import InputError
from ratelab.formatting import format_count
from ratelab.importer.builder import ScenarioBuilder
from ratelab.importer.traffic import UNREACHED, Omission
from ratelab.rules import (
    Feature,
    Finding,
    RuleSet,
    find_bundled_features,
    lint_rules,
    parse_domain,
    read_rule_documents,
)
from ratelab.rules.files import list_rule_files
from ratelab.rules.findings import remove_accepted
from ratelab.rules.manifests import extract_rule_files
from ratelab.scenario import engine, loading
from ratelab.scenario.model import Scenario
from ratelab.scenario.review import find_rules_unreachable_in_all
from ratelab.yaml_document import Map, Node


class ConfigLinter:
    """An invalid file does not hide the findings in the others."""

    def __init__(
        self, paths: Iterable[Path], ignored_ids: Container[str] = (), drop_filters: Sequence[str] = ()
    ) -> None:
        self._drop_filters = drop_filters
        self.errors: list[InputError] = []
        self.warnings: list[Finding] = []
        self.omissions: list[Omission] = []
        """The limits that the config appears to produce, but for which Envoy confirmed no request."""
        self.bundled_features: list[Feature] = []
        """Each use of a feature that envoyproxy/ratelimit lacks."""
        self.summaries: list[str] = []
        """The content of each valid file."""
        self._rules: list[Map] = []
        self._scenario_rules: list[Map] = []
        self._envoys: list[EnvoyConfig] = []
        for file in dict.fromkeys(file for path in paths for file in self._list_files(path)):
            with self._collect_errors():
                self._read_file(file)
        with self._collect_errors():
            self._lint_combination()
        self.warnings = remove_accepted(self.warnings, ignored_ids)

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.errors.append(error)

    def _list_files(self, path: Path) -> list[Path]:
        if not path.exists() and str(path) in loading.list_bundled_scenarios():
            return [loading.find_scenario(path)]
        if not (files := list_rule_files(path)):
            self.errors.append(InputError(path, "contains no file", "Name the files or their directory."))
        return files

    def _read_file(self, path: Path) -> None:
        if path.suffix.lower() == ".ini" or _is_inventory(nodes := read_config_documents(path)):
            cause = "is an Ansible inventory, not a rule file, a scenario or an Envoy config"
            raise InputError(path, cause, f"ratelab up -i {path} checks it before it changes any host.")
        if _is_scenario(nodes):
            self._lint_scenario(loading.build_scenario(nodes, path), path)
            return
        if envoy := find_envoy_config(nodes, path):
            envoy = envoy.drop_filters(self._drop_filters, "--drop-filter") if self._drop_filters else envoy
            reject_unsupported_listeners(envoy)
            validate_config(envoy)
            self._envoys.append(envoy)
            self.summaries.append(f"{path}: an Envoy config with {format_count(len(envoy.routes), 'route')}")
        if not envoy or extract_rule_files(nodes):
            documents = read_rule_documents(path)
            rules = RuleSet(map(parse_domain, documents))
            self._rules += documents
            self.summaries.append(f"{path}: {format_count(len(rules.rules), 'rule')} in {', '.join(rules.domains)}")

    def _lint_scenario(self, scenario: Scenario, path: Path) -> None:
        self._scenario_rules = scenario.rules
        variants = list(loading.build_variants(scenario).values())
        for variant in variants or [scenario]:
            engine.validate_scenario(variant, "bundled", is_local=True)
            if variant.envoy or any(route.descriptors for route in variant.routes):  # A capture validates the rest.
                validate_config(variant.config)
            self.bundled_features += engine.find_bundled_only_features(variant)
        self.warnings += lint_scenarios(*variants or [scenario])
        suffix = f" with {format_count(len(variants), 'variant')}" if variants else ""
        self.summaries.append(f"{path}: a scenario{suffix}")

    def _lint_combination(self) -> None:
        ruleset = RuleSet(map(parse_domain, self._rules))
        self.warnings += lint_rules(ruleset)
        self.bundled_features += find_bundled_features(ruleset)
        # Against incomplete rules, an Envoy config would appear to match nothing.
        rules = [] if self.errors else self._rules or self._scenario_rules
        if builders := [ScenarioBuilder(rules, envoy, is_exhaustive=True) for envoy in self._envoys]:
            self.warnings += (finding for builder in builders for finding in builder.lint_configuration())
            self.warnings += find_rules_unreachable_in_all(*(builder.base_scenario for builder in builders))
        self.omissions += (
            item for builder in builders for item in builder.omissions if item.reason.startswith(UNREACHED)
        )


def _is_inventory(nodes: list[Node]) -> bool:
    groups = nodes[0].values() if nodes and isinstance(nodes[0], Map) else ()
    return any(isinstance(group, Map) and group.keys() & {"hosts", "children"} for group in groups)


def _is_scenario(nodes: list[Node]) -> bool:
    root = nodes[0] if nodes else None
    if not isinstance(root, Map) or root.keys() & {"domain", "descriptors", "kind", "virtual_hosts", "filter_chains"}:
        return False
    return bool(root.keys() & Scenario.model_fields)

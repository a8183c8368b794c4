"""Builds a scenario from rules and an Envoy config."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ratelab.envoy.review import find_wasted_quota
from ratelab.envoy.session import CaptureSession
from ratelab.envoy.validation import validate_config
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.sources import load_envoy_config
from ratelab.errors import InputError
from ratelab.importer.samples import Fillers, build_sample
from ratelab.importer.sizing import LOAD_SECONDS
from ratelab.importer.targets import list_route_specs
from ratelab.importer.traffic import TrafficDeriver, choose_unique_name
from ratelab.rules import Finding, RuleSet, parse_domain
from ratelab.rules.findings import remove_accepted
from ratelab.scenario import review
from ratelab.scenario.candidate import read_candidate
from ratelab.scenario.loading import build_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.overrides import build_node
from ratelab.yaml_document import Map


class ScenarioBuilder:
    """The scenario's nodes keep their locations in the user's files, so findings point there."""

    def __init__(
        self, rules: Sequence[Map], envoy: EnvoyConfig | None = None, is_lab: bool = True, is_exhaustive: bool = False
    ) -> None:
        """Without `is_lab`, the traffic is for `--target`. `is_exhaustive` seeks a request for every limit."""
        self.rules, self.envoy = rules, envoy
        self._location = envoy.where if envoy else rules[0].where
        routes = {"envoy": envoy} if envoy else {"routes": _generate_routes(RuleSet(map(parse_domain, rules)))}
        self._sections: dict[str, Any] = {
            "name": rules[0]["domain"] if rules else "local",
            "description": "Traffic that exceeds each limit",
            "rules": list(rules) or {"domain": "none"},
            **routes,
        }
        self.base_scenario = self._parse_sections({"traffic": {"requests": 1}})
        """The rules and the config, without derived traffic."""
        with CaptureSession(self.base_scenario.config) as session:
            deriver = TrafficDeriver(self.base_scenario, session, is_lab, is_exhaustive)
            self._bypasses = list(_find_bypasses(self.base_scenario, session)) if envoy else []
        self.classes, self.omissions = deriver.classes, deriver.omissions

    @classmethod
    def load_files(
        cls, rule_paths: Sequence[Path], envoy_path: Path | None, drop_filters: Sequence[str] = (), is_lab: bool = True
    ) -> Self:
        if drop_filters and not envoy_path:
            raise InputError("--drop-filter", "needs --envoy", "In a scenario, list the names under drop_filters.")
        envoy = load_envoy_config(envoy_path) if envoy_path else None
        if envoy and drop_filters:
            envoy = envoy.drop_filters(drop_filters, "--drop-filter")
        if envoy:
            validate_config(envoy)
        return cls(read_candidate(rule_paths).rules, envoy, is_lab)

    def lint_configuration(self) -> Iterator[Finding]:
        yield from self._bypasses
        yield from (review.lint_configuration if self.rules else review.lint_routes)(self.base_scenario)
        for generated in self.classes.values():
            yield from find_wasted_quota(generated.trace)

    @cached_property
    def warnings(self) -> list[Finding]:
        return remove_accepted([*self.lint_configuration(), *review.find_rules_unreachable_in_all(self.base_scenario)])

    def build_scenario(self, overrides: Sequence[str] = ()) -> Scenario:
        if not self.rules and any(route.global_limits for route in self.base_scenario.config.routes):
            raise InputError(self._location, "these routes call a rate limit service", "Give its rule files as well.")
        if not self.classes:
            raise InputError(self._location, "no limit here can be exceeded by derived traffic", "Write a scenario.")
        total = sum(generated.traffic_class.weight for generated in self.classes.values())
        mix = {name: build_node(generated.settings, generated.location) for name, generated in self.classes.items()}
        traffic = {"rate": f"{math.ceil(total / LOAD_SECONDS)}/s", "duration": f"{LOAD_SECONDS}s", "mix": mix}
        left_out = {omission.target.label: omission.reason for omission in self.omissions}
        return self._parse_sections({"traffic": traffic, "left_out": left_out}, overrides)

    def _parse_sections(self, sections: dict[str, Any], overrides: Sequence[str] = ()) -> Scenario:
        return build_scenario([build_node(self._sections | sections, self._location)], Path(), overrides)


def _generate_routes(rules: RuleSet) -> list[Map]:
    """Without an Envoy config: one route for each sequence of keys, which reads each value from a header."""
    locations: dict[tuple[str, tuple[str, ...]], str] = {}
    for rule in rules.rules:
        locations.setdefault((rule.domain, tuple(key for key, _ in rule.path)), rule.where)
    routes: dict[str, Map] = {}
    for (domain, keys), location in locations.items():
        name = choose_unique_name("-".join([domain, *keys] if len(rules.domains) > 1 else keys), routes)
        headers: list[str] = []
        for key in keys:
            headers.append(choose_unique_name(f"x-{key.lower().removeprefix('x-')}", headers))
        actions: list[dict[str, Any]] = [
            {key: {}}
            if key == "remote_address"
            else {"request_headers": {"header_name": header, "descriptor_key": key}}
            for key, header in zip(keys, headers, strict=True)
        ]
        match = {"prefix": "/"} if len(locations) == 1 else {"path_separated_prefix": f"/{name}"}
        routes[name] = build_node({**match, "domain": domain, "rate_limits": [{"actions": actions}]}, location)
    return list(routes.values()) or [build_node({"prefix": "/"}, "")]


def _find_bypasses(scenario: Scenario, session: CaptureSession) -> Iterator[Finding]:
    """Routes on which a client avoids every global limit by omitting a header or a query parameter."""
    samples = [
        (spec.route, sample)
        for spec in list_route_specs(scenario)
        if any(action.request_input for limit in spec.route.global_limits for action in limit.actions)
        if (sample := build_sample(scenario.config, spec, Fillers()))
        if not sample.jwt  # The token may be the source of the header.
    ]
    for (route, _), request in zip(samples, session.capture_requests([sample for _, sample in samples]), strict=True):
        for limit in route.global_limits if request.route == route.label and not request.descriptors else ():
            for action in limit.actions:
                if (cause := action.missing_cause) in request.missing:
                    fix = f"A missing value drops the whole descriptor. Add an item without {action.key}."
                    yield Finding("bypass", limit.message.where, f"this limit is bypassed if {cause}", fix)

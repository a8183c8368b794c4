"""Lists the limits that derived traffic should exceed, each with the routes that may reach it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ratelab.envoy.session import CaptureSession
from ratelab.envoy.trace import LocalLimit
from ratelab.envoy_config.buckets import match_local_shape
from ratelab.importer.samples import RequestSpec
from ratelab.rules import Rule
from ratelab.scenario.credentials import find_credential_keys
from ratelab.scenario.model import Scenario
from ratelab.scenario.reach import find_reachable_nodes

Limit = Rule | LocalLimit


class TargetLimit(NamedTuple):
    class_name: str
    limit: Limit | None
    """None for whichever limit Envoy sends as an override."""
    label: str
    description: str
    location: str
    specs: list[RequestSpec]


def list_route_specs(scenario: Scenario) -> list[RequestSpec]:
    return [
        RequestSpec(entry_point, route) for entry_point in scenario.config.entry_points for route in entry_point.routes
    ]


def list_rule_targets(scenario: Scenario) -> Iterator[TargetLimit]:
    specs_by_rule, overridden = defaultdict(list), defaultdict(list)
    for spec in sorted(
        list_route_specs(scenario), key=lambda spec: len(spec.route.global_limits) + len(spec.route.local_configs)
    ):
        for limit, shape in ((item, shape) for item in spec.route.global_limits for shape in item.shapes):
            for node in find_reachable_nodes(scenario.ruleset, limit.domain, shape):
                specs_by_rule[node.rule].append(spec._replace(shape=shape))
            if "limit" in limit.message:
                overridden[limit.domain, *(action.key for action in shape)].append(
                    spec._replace(limit=limit, shape=shape, patterns=[""] * len(shape))
                )
    credential_keys = find_credential_keys(scenario)
    for rule in scenario.ruleset.rules:
        class_name = "-".join(key if key in credential_keys else value or key for key, value in rule.path)
        description = f"{rule.label}, {' and '.join(map(str, rule.windows)) or 'unlimited'}"
        specs = [spec._replace(patterns=[value for _, value in rule.path]) for spec in specs_by_rule[rule]]
        yield TargetLimit(class_name, rule, rule.label, description, rule.where, specs)
    for names, specs in overridden.items():
        label = f"the limit override of {'.'.join(names)}"
        yield TargetLimit(
            "-".join([*names[1:], "override"]), None, label, label, specs[0].shape[0].settings.where, specs
        )


def list_bucket_targets(scenario: Scenario, session: CaptureSession) -> Iterator[TargetLimit]:
    route_specs = list_route_specs(scenario)
    for limit, (route_indexes, entries) in zip(session.local_limits, session.local_sources, strict=True):
        specs = [route_specs[index] for index in route_indexes]
        if entries:
            specs = [
                spec._replace(shape=shape, patterns=[value for _, value in entries])
                for spec in specs
                for _, config in spec.route.local_configs
                for rate_limit in spec.route.get_local_limits(config)
                for shape in rate_limit.shapes
                if match_local_shape(entries, shape)
            ]
        description = f"the local bucket of {limit.max_tokens} on {limit.name}"
        if route_indexes:
            yield TargetLimit(
                f"local-{limit.name}".replace("local-/local", "local"),
                limit,
                limit.name,
                description,
                limit.where,
                specs,
            )

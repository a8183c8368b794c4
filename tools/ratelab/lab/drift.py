"""How a lab differs from what was deployed, and from a scenario."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ratelab.lab.lab import Lab
from ratelab.scenario import loading
from ratelab.scenario.model import Scenario


def find_drift(lab: Lab, scenario: Scenario | None) -> list[str]:
    drift = [
        f"{difference} on {host.name}" if len(lab.hosts) > 1 else difference
        for host in lab.hosts.values()
        for difference in host.agent.list_drift()
    ]
    if scenario:
        overrides = next(iter(lab.hosts.values())).agent.read_overrides()
        drift += _compare_scenarios(
            lab.scenario, loading.parse_scenario(scenario.dump_resolved(), "SCENARIO", overrides)
        )
    return drift


def _compare_scenarios(deployed: Scenario, expected: Scenario) -> Iterator[str]:
    """Traffic, faults and expectations are not deployed, so they are not compared."""
    deployed_settings, expected_settings = _list_settings(deployed), _list_settings(expected)
    if expected.lab.relays is None:  # `ratelab up` adds relays to a local lab.
        expected_settings["lab.relays"] = deployed_settings["lab.relays"]
    for key in sorted({*deployed_settings, *expected_settings}):
        value, expected_value = deployed_settings.get(key), expected_settings.get(key)
        if value != expected_value:
            yield f"{key} is {json.dumps(value)}; the scenario has {json.dumps(expected_value)}"
    if deployed.ruleset.digest != expected.ruleset.digest:
        yield f"the rules differ from those of {expected.name}"
    if _dump_proxy_config(deployed) != _dump_proxy_config(expected):
        yield f"the {'Envoy config differs' if expected.envoy else 'routes differ'} from {expected.name}"


def _list_settings(scenario: Scenario) -> dict[str, object]:
    return dict(_flatten("lab", scenario.lab.model_dump(mode="json", by_alias=True)))


def _dump_proxy_config(scenario: Scenario) -> Any:
    return scenario.model_dump(mode="json", include={"envoy" if scenario.envoy else "routes"})


def _flatten(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _flatten(f"{key}.{name}", child)
    else:
        yield key, value

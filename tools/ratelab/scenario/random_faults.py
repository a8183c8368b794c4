"""Replaces each `random` fault with a schedule drawn from its seed."""

from collections.abc import Iterator
from random import Random
from typing import Any

from ratelab.errors import InputError
from ratelab.scenario.faults import Fault, RandomFaults
from ratelab.scenario.lab_services import PlannedService, is_discovered, list_clients, list_services
from ratelab.scenario.model import Scenario
from ratelab.scenario.stack import LabSettings
from ratelab.services import FAULT_TYPES

_MIN_SLOT = 0.5
"""The seconds that each fault needs."""
_MARGIN_SHARE = 0.1
"""By default, this share of the load is free of faults at its start, and again at its end."""


def expand_random_faults(scenario: Scenario) -> Scenario:
    """The other faults keep their indexes."""
    faults, appended = list(scenario.faults), list[Fault]()
    for index, fault in enumerate(scenario.faults):
        if fault.random:
            location, seconds = scenario.locate_setting("faults", index), scenario.traffic.seconds
            if not seconds:
                raise InputError(
                    location, "random faults need a load of known length", "Set traffic.rate and duration."
                )
            start = fault.at or seconds * _MARGIN_SHARE
            length = min(fault.duration or seconds * (1 - _MARGIN_SHARE) - start, seconds - start)
            faults[index], *others = draw_schedule(scenario.lab, fault.random, start, length, location)
            appended += others
    return scenario.model_copy(update={"faults": faults + appended}) if faults != scenario.faults else scenario


def draw_schedule(lab: LabSettings, draw: RandomFaults, start: float, length: float, location: str) -> Iterator[Fault]:
    """Each fault has a time slot of its own, so no two conflict."""
    count, random = draw.count, Random(draw.seed)
    if (slot := length / count) < _MIN_SLOT:
        cause = f"{count} random faults need {count * _MIN_SLOT:g}s, and have {max(length, 0):g}s"
        raise InputError(location, cause, "Lower count, or allow more time.")
    # Every inventory has at least these services.
    services = list_services(lab, limiter_count=1, api_count=0, proxy_count=2)
    targets_by_action = {action: targets for action in FAULT_TYPES if (targets := _list_targets(action, services))}
    for number in range(count):
        action = random.choice(list(targets_by_action))
        at, duration = start + slot * (number + random.uniform(0, 0.1)), round(slot * random.uniform(0.2, 0.5), 2)
        keys = _draw_keys(action, random.choice(targets_by_action[action]), services, duration, random)
        yield Fault.model_validate(keys | {"at": round(at, 2)})


def _list_targets(action: str, services: list[PlannedService]) -> list[PlannedService]:
    kinds = set(FAULT_TYPES[action].kinds) - {"sentinel"} - ({"envoy"} if action == "partition" else set())
    targets = [service for service in services if service.kind in kinds]
    if action == "reshard":
        return [target for target in targets if target.store.startswith("shard")]
    if action == "failover":
        stores = [target.store for target in targets if is_discovered(target, services)]
        return [target for target in targets if stores.count(target.store) > 1]
    return targets


def _draw_keys(
    action: str, target: PlannedService, services: list[PlannedService], duration: float, random: Random
) -> dict[str, Any]:
    keys: dict[str, Any] = {action: "ratelimit-1" if target.name == "ratelimit" else target.name}
    if action == "restart":
        return (
            keys if target.kind == "redis" else {action: target.kind, "rolling": True, "every": max(duration / 2, 0.05)}
        )
    if action == "slow":
        delay = random.choice([10, 50, 300])
        keys |= {"by": f"{delay}ms", "jitter": f"{delay // 2}ms", "share": random.choice(["10%", "50%", "100%"])}
    elif action == "partition":
        client = random.choice(list_clients(target, services))
        keys["from"] = client.kind if is_discovered(target, services) else client.name
    elif action in ("flap", "reset"):
        keys["every"] = max(duration / 2, 0.05)
    return keys | ({"for": duration} if "for" in FAULT_TYPES[action].options else {})

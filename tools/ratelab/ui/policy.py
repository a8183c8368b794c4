"""The policy form. It is read from a lab's scenario, and applied as overrides of that scenario."""

import json
import time
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ValidationInfo, field_serializer, field_validator

from ratelab.errors import InputError
from ratelab.rules import Rule
from ratelab.rules.duration import format_exact_duration
from ratelab.rules.model import MAX_COUNT, UNITS, Algorithm
from ratelab.scenario import loading
from ratelab.scenario.model import Scenario
from ratelab.scenario.units import Duration
from ratelab.ui.fields import require_integer

FailureMode = Literal["open", "closed"]

_MAX_RULES = 100
_QUEUE_FRACTION = 0.8
"""The fraction of the proxies' timeout that a request may wait in a leaky bucket."""


class LimitForm(BaseModel):
    """The validation context is the lab's engine."""

    label: str = ""
    algorithm: Algorithm
    requests: Annotated[int, require_integer(0, MAX_COUNT)]
    window: Duration
    burst: Annotated[int, require_integer(1, MAX_COUNT)] | None = None
    """A token bucket's capacity."""

    @classmethod
    def from_rule(cls, rule: Rule) -> Self:
        (window,) = rule.windows
        entries = ", ".join(f"{key}={value}" if value else f"each {key}" for key, value in rule.path)
        return cls(
            label=f"{entries} ({rule.domain})",
            algorithm=window.algorithm,
            requests=window.limit,
            window=window.seconds,
            burst=window.burst if window.algorithm == "token_bucket" else None,
        )

    def dump_rate_limit(self, max_delay: float) -> dict[str, object]:
        """Use envoyproxy/ratelimit's keys where they suffice. None removes a key."""
        unit = next((unit for unit, seconds in UNITS.items() if seconds == self.window), None)
        return {
            "algorithm": None if self.algorithm == "fixed_window" else self.algorithm,
            "requests_per_unit": self.requests,
            "unit": unit,
            "window": None if unit else format_exact_duration(self.window),
            "burst": self.burst if self.algorithm == "token_bucket" else None,
            "max_delay": format_exact_duration(max_delay) if self.algorithm == "leaky_bucket" else None,
        }

    @field_validator("requests")
    @classmethod
    def _validate_refill_rate(cls, requests: int, info: ValidationInfo) -> int:
        if requests == 0 and info.data.get("algorithm", "").endswith("bucket"):
            raise ValueError("0 never refills a bucket; expected at least 1")
        return requests

    @field_validator("window")
    @classmethod
    def _validate_window(cls, seconds: float, info: ValidationInfo) -> float:
        if seconds < 0.001:
            raise ValueError(f"{seconds:g}s is too short; expected at least 1ms")
        if info.context == "upstream" and seconds not in UNITS.values():
            raise ValueError(f"envoyproxy/ratelimit has no window of {seconds:g}s; expected 1s, 1m, 1h or 1d")
        return seconds

    @field_serializer("window")
    def _format_window(self, seconds: float) -> str:
        for unit in ("day", "hour", "minute"):
            if seconds % UNITS[unit] == 0:
                return f"{int(seconds // UNITS[unit])}{unit[0]}"
        return format_exact_duration(seconds)


class Notice(BaseModel):
    text: str
    expiry_time: float


class PolicyForm(BaseModel):
    limits: dict[str, LimitForm] = {}
    """By the rule's dotted path in the scenario. Rules that a command omits are unchanged."""
    store: Literal["redis", "fallback", "memory"]
    failure_mode: FailureMode

    @classmethod
    def from_scenario(cls, scenario: Scenario, failure_mode: FailureMode) -> Self:
        limits = {path: LimitForm.from_rule(rule) for path, rule in _find_editable_rules(scenario).items()}
        store = "fallback" if scenario.lab.fallback else scenario.lab.store
        return cls(limits=limits, store=store, failure_mode=failure_mode)

    def apply_to_scenario(self, scenario: Scenario) -> Scenario:
        """Apply everything except `failure_mode`, which is a runtime setting of the proxies."""
        rules = _find_editable_rules(scenario)
        settings: dict[str, object] = {
            "lab.store": "memory" if self.store == "memory" else "redis",
            "lab.fallback": self.store == "fallback",
        }
        for path, limit in self.limits.items():
            if path not in rules:
                raise InputError(path, f"{scenario.name} has no editable rule at this path", "Reload the page.")
            max_delay = rules[path].windows[0].max_delay or scenario.lab.timeout * _QUEUE_FRACTION
            settings |= {f"{path}.rate_limit.{key}": value for key, value in limit.dump_rate_limit(max_delay).items()}
        overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        return loading.parse_scenario(scenario.dump_resolved(), scenario.name, overrides)

    def explain_raised_limit(self, previous: "PolicyForm") -> Notice | None:
        """A fixed window also counts rejected requests, so a raised limit may admit nothing until the window ends."""
        for path, limit in self.limits.items():
            old = previous.limits[path]
            keeps_counters = self.store == previous.store and limit.window == old.window
            if keeps_counters and limit.algorithm == old.algorithm == "fixed_window" and limit.requests > old.requests:
                return Notice(
                    text=f"The limit of {old.label} rose from {old.requests:,} to {limit.requests:,}, but a fixed "
                    f"window also counts rejected requests. A client that has already sent {limit.requests:,} stays "
                    "rate limited until the window ends, or until you press Reset.",
                    expiry_time=(time.time() // limit.window + 1) * limit.window,
                )
        return None


def _find_editable_rules(scenario: Scenario) -> dict[str, Rule]:
    """Return the rules that have a single unnamed window, by dotted path."""
    rules = {rule.where: rule for rule in scenario.ruleset.rules if [window.name for window in rule.windows] == [""]}
    nodes = (node for index, domain in enumerate(scenario.rules) for node in _iterate_nodes(f"rules.{index}", domain))
    return dict(islice(((path, rules[node.where]) for path, node in nodes if node.where in rules), _MAX_RULES))


def _iterate_nodes(path: str, parent: Any) -> Iterator[tuple[str, Any]]:
    children = parent.get("descriptors")
    for index, node in enumerate(children if isinstance(children, list) else []):
        yield f"{path}.descriptors.{index}", node
        yield from _iterate_nodes(f"{path}.descriptors.{index}", node)

"""The Python API: load a setup, ask which limits a request meets, and send requests through a lab."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import requests
from pydantic import ValidationError

from ratelab.envoy.session import CaptureSession
from ratelab.envoy.trace import match_request
from ratelab.errors import InputError, LabError
from ratelab.importer.builder import ScenarioBuilder
from ratelab.lab import faults, http
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.lab.timing import measure_limiter_clock, wait_for_window
from ratelab.load.request import expand_placeholders
from ratelab.progress import ignore_progress
from ratelab.provision.lifecycle import provision_for_run
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.flow import create_run_directory
from ratelab.runner.plan import RunPlan, load_run_scenario
from ratelab.scenario.envoy_key import complete_class
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import TrafficClass
from ratelab.scenario.units import describe_validation_error
from ratelab.yaml_document import dump_yaml

if TYPE_CHECKING:
    from ratelab.storage.result import Result

__all__ = [
    "AppliedLimit",
    "InputError",
    "LabError",
    "LimitInspector",
    "RunningLab",
    "Scenario",
    "inspect_limits",
    "load_setup",
    "start_lab",
]

StrPath = str | PathLike[str]
_TEST_SECONDS = 5
"""The time that the requests after a reset have, before a long window may end."""
_REQUEST_TIMEOUT = 30


def load_setup(
    scenario: StrPath | None = None,
    *,
    rules: StrPath | Sequence[StrPath] = (),
    envoy: StrPath | None = None,
    overrides: Sequence[str] = (),
    drop_filters: Sequence[str] = (),
    is_lab: bool = True,
    on_derived: Callable[[ScenarioBuilder], object] = ignore_progress,
) -> Scenario:
    """A scenario file or a bundled name, or else a scenario derived from `rules` and `envoy`, as `ratelab run` has it.

    Each of `overrides` is `KEY=VALUE`, as for `--set`. `on_derived` receives the builder, which has the warnings.
    """
    rule_paths = [Path(rules)] if isinstance(rules, str | PathLike) else list(map(Path, rules))
    if not (rule_paths or envoy):
        dropped = [f"drop_filters={dump_yaml(list(drop_filters))}"] if drop_filters else []
        return load_run_scenario(str(scenario) if scenario else None, [*overrides, *dropped], is_target=not is_lab)
    if scenario:
        fix = "To run it with other rules, add --set rules=FILE. For several rule files, repeat --rules."
        raise InputError(scenario, "cannot be run with --rules or --envoy, which derive a scenario", fix)
    builder = ScenarioBuilder.load_files(rule_paths, Path(envoy) if envoy else None, drop_filters, is_lab=is_lab)
    on_derived(builder)
    return builder.build_scenario(overrides)


class AppliedLimit(NamedTuple):
    """One window of a rule, or one local bucket, that applies to a request."""

    name: str
    requests: int
    seconds: float
    cost: int
    is_local: bool = False
    is_shadow: bool = False


class LimitInspector:
    """Asks a real Envoy, without a lab. Each question takes milliseconds."""

    def __init__(self, setup: Scenario, session: CaptureSession) -> None:
        self._setup, self._session = setup, session

    def find_limits(self, path: str = "/", **request: Any) -> list[AppliedLimit]:
        """`request` takes the keys of a traffic class, such as `method`, `headers`, `jwt` and `address`."""
        (captured,) = self._session.capture_requests([_build_class(self._setup, path, request)])
        if captured.rejection and not (captured.descriptors or captured.buckets):
            raise InputError(
                path,
                f"Envoy responds with {captured.rejection}, before any limit",
                "Check the host and the credentials.",
            )
        buckets = ((self._session.local_limits[bucket.limit], bucket.cost) for bucket in captured.buckets)
        limits = [
            AppliedLimit(local.name, local.tokens_per_fill, local.fill_interval, cost, is_local=True)
            for local, cost in buckets
        ]
        for (rule, _), cost in match_request(captured, self._setup.ruleset).increments:
            is_shadow = rule.shadow or self._setup.lab.modes.shadow
            limits += (
                AppliedLimit(rule.label, window.limit, window.seconds, cost, False, is_shadow)
                for window in rule.windows
            )
        return limits


@contextmanager
def inspect_limits(setup: Scenario) -> Iterator[LimitInspector]:
    with CaptureSession(setup.config) as session:
        yield LimitInspector(setup, session)


class RunningLab:
    """A running lab on this machine."""

    def __init__(self, setup: Scenario, lab: Lab, location: LabLocation) -> None:
        self._setup, self._lab, self._location = setup, lab, location
        self.listeners = lab.listeners
        """The URL of each proxy, for your own HTTP client."""
        self._next_listener = cycle(self.listeners)

    def send_requests(self, count: int = 1, path: str = "/", **request: Any) -> list[requests.Response]:
        """Send one after another, round-robin over the proxies. `request` is as for `find_limits`."""
        template = _build_class(self._setup, path, request).build_template()
        headers = {name: expand_placeholders(value, 0) for name, value in template.headers.items()} | template.secrets
        options: dict[str, Any] = {"headers": headers, "data": template.body.encode()}
        self._avoid_boundaries(max_length=2 * _TEST_SECONDS)
        urls = (next(self._next_listener) + template.path for _ in range(count))
        return [http.send_request(template.method, url, _REQUEST_TIMEOUT, **options) for url in urls]

    @contextmanager
    def inject_fault(self, action: str, target: str, delay_seconds: float | None = None) -> Iterator[None]:
        """Apply a fault, such as `("kill", "redis")`, and repair it when the block ends. `slow` takes the delay."""
        faults.apply_fault(self._lab, action, target, delay_seconds)
        try:
            yield
        finally:
            faults.repair_fault(self._lab, target)

    def run_traffic(
        self, traffic: Mapping[str, Any] | None = None, output_directory: StrPath | None = None, **sections: Any
    ) -> "Result":
        """Reset the lab, run a load and return its verdict. `traffic`, `faults` and `expect` replace the setup's."""
        from ratelab.report import analyze_and_report  # Importing the analysis would delay the CLI's start.

        sections |= {"traffic": traffic} if traffic else {}
        for name in sections.keys() - {"traffic", "faults", "expect"}:
            raise InputError(name, "cannot change in a running lab", "Give it to load_setup as an override.")
        overrides = ["steps=", "variants=", *(["expect=", "left_out="] if traffic else [])]
        overrides += (f"{name}={dump_yaml(value)}" for name, value in sections.items())
        scenario = parse_scenario(self._setup.dump_resolved(), self._setup.name, overrides)
        plan = RunPlan.build_for_lab(scenario, self._location, "ratelab.api")
        path = create_run_directory(scenario.name, Path(output_directory) if output_directory else None)
        run_on_lab(self._lab, plan.scenario, path, plan.command, ignore_progress)
        return analyze_and_report(path)

    def reset(self) -> None:
        """Repair every fault, and clear every counter."""
        self._lab.reset()
        self._avoid_boundaries()

    def _avoid_boundaries(self, max_length: float = float("inf")) -> None:
        """Wait out a window that is about to end, so that a count does not depend on the time of day."""
        windows = (window for rule in self._setup.ruleset.rules for window in rule.windows)
        for length in sorted({window.seconds for window in windows if window.algorithm.endswith("_window")}):
            if length <= max_length:
                wait_for_window(length, min(0.8 * length, _TEST_SECONDS), measure_limiter_clock(self._lab))


@contextmanager
def start_lab(setup: Scenario, ratelimit: StrPath | None = None) -> Iterator[RunningLab]:
    """A temporary lab with empty counters. `ratelimit` is the path of an envoyproxy/ratelimit to run."""
    location = LabLocation(ratelimit=Path(ratelimit) if ratelimit else None)
    with provision_for_run(setup, location) as fleet:
        session = RunningLab(setup, fleet.labs[0], location)
        session.reset()
        yield session


def _build_class(setup: Scenario, path: str, request: Mapping[str, Any]) -> TrafficClass:
    try:
        return complete_class(setup.config, TrafficClass.model_validate({"path": path, **request}), path)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(".".join(map(str, detail["loc"])), describe_validation_error(detail)) from None

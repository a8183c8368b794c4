"""Runs the trials: the config as it is, each mitigation, promising combinations, and the verification."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.sources import find_envoy_config
from ratelab.errors import InputError, LabError
from ratelab.lab.fleet import Fleet
from ratelab.lab.location import LabLocation
from ratelab.provision.lifecycle import provision_for_run, provision_labs
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.hardening import patches, selection
from ratelab.runner.hardening.impact import TrialAnalysis
from ratelab.runner.hardening.mitigations import (
    REPLICAS,
    Mitigation,
    list_mitigations,
    merge_mitigations,
    select_closed_routes,
)
from ratelab.runner.plan import RunPlan
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.random_faults import expand_random_faults
from ratelab.storage.hardening import Goal, Hardening, Trial
from ratelab.yaml_document import parse_documents

TIME_LIMIT = 290
"""Seconds, with the standard faults."""
MAX_COMBINATION_COUNT, MAX_VERIFICATION_COUNT = 2, 2
_STANDARD_FAULTS = """[
    {kill: ratelimit-1, at: 0.8s, for: 1.4s},
    {partition: ratelimit-1, at: 3.8s, for: 1.4s},
    {slow: ratelimit, by: 50ms, jitter: 30ms, share: 10%, at: 6.4s, for: 1s},
    {kill: redis, at: 8.5s, for: 1s},
    {restart: ratelimit, rolling: true, every: 0.6s, at: 10.7s},
]"""
_STANDARD_DURATION, _DEFAULT_RATE, _MAX_RATE = 15, 200, 1000

TrialCallback = Callable[[int, int, str], None]
"""Receives the number of finished runs, the expected number of runs, and the current activity."""


@dataclass(frozen=True)
class HardeningRequest:
    scenario: Scenario
    location: LabLocation
    command: str
    scenario_path: Path | None = None
    envoy_path: Path | None = None
    max_failed_open: int | None = None
    max_false_rejections: int | None = None
    closed_routes: Sequence[str] = ()


class HardeningSearch:
    """`report` stays valid when an interrupt ends the search early."""

    def __init__(self, request: HardeningRequest) -> None:
        self._request = request
        self._scenario = _build_base_scenario(request.scenario, is_derived=not request.scenario_path)
        RunPlan.build_for_lab(self._scenario, request.location, request.command)
        self._closed_routes = select_closed_routes(self._scenario.config.routes, request.closed_routes)
        self._deadline = math.inf if request.scenario.faults else time.monotonic() + TIME_LIMIT
        self._mitigations: dict[str, Mitigation] = {}
        self._classes_by_route = defaultdict[int, list[str]](list)
        self._healthy_p99 = self._trial_seconds = 0.0
        self._run_count, self._expected_count = 0, 12
        labels = [fault.label for fault in self._scenario.faults]
        self.report = Hardening(
            scenario=request.scenario.name, engine=request.location.engine, command=request.command, faults=labels
        )

    def run_trials(self, directory: Path, show_progress: TrialCallback) -> None:
        self._directory, self._show_progress, request, report = directory, show_progress, self._request, self.report
        with provision_for_run(self._scenario, request.location, self._create_reporter("as it is")) as fleet:
            candidates = self._run_baseline(fleet)
            self._expected_count = len(candidates) + 3
            for names in candidates:
                self._try_candidate(names, fleet.location, reserved_count=2)
            for _ in range(MAX_COMBINATION_COUNT):
                # The default goal follows the best trial, so a combination must aim beyond it.
                goal = self._choose_goal(report.trials[0].total.failed_open // selection.TARGET_REDUCTION)
                if combination := selection.propose_combination(report.trials, goal, list(self._mitigations)):
                    self._try_candidate(combination, fleet.location, reserved_count=1)
        report.goal = goal = self._choose_goal(None)
        for trial in selection.rank_trials(report.trials, goal, list(self._mitigations))[:MAX_VERIFICATION_COUNT]:
            if (report.verifications and not self._has_time(1)) or self._verify_trial(trial, goal):
                break

    def _choose_goal(self, default_failed_open: int | None) -> Goal:
        max_failed_open = (
            default_failed_open if self._request.max_failed_open is None else self._request.max_failed_open
        )
        return selection.choose_goal(self.report.trials, max_failed_open, self._request.max_false_rejections)

    def _run_baseline(self, fleet: Fleet) -> list[list[str]]:
        """Return the candidates."""
        start_time, analysis = time.monotonic(), self._run_load(fleet, self._scenario, "as it is")
        self._healthy_p99, self._trial_seconds = analysis.healthy_p99, time.monotonic() - start_time
        self.report.engine = analysis.result.engine
        self.report.trials.append(self._build_trial([], analysis, "as it is"))
        run = analysis.run
        for (class_index, _), trace in run.clients.examples.items():
            for index, route in enumerate(self._scenario.config.routes):
                if route.label == trace.request.route and route.global_limits and trace.increments:
                    self._classes_by_route[index].append(run.class_names[class_index])
        mitigations = list_mitigations(self._scenario, analysis.result, self._classes_by_route, self._closed_routes)
        self._mitigations = {mitigation.name: mitigation for mitigation in mitigations}
        self.report.descriptions = {name: mitigation.description for name, mitigation in self._mitigations.items()}
        has_replicas = run.limiter_count > run.scenario.lab.regions
        candidates = [
            [name, REPLICAS] if mitigation.needs_replicas and not has_replicas else [name]
            for name, mitigation in self._mitigations.items()
        ]
        # If time runs out, the last are skipped. These two seldom stop a leak on their own.
        return sorted(candidates, key=lambda names: names in ([REPLICAS], ["local backstop"]))

    def _has_time(self, run_count: int) -> bool:
        return time.monotonic() + run_count * self._trial_seconds <= self._deadline

    def _try_candidate(self, names: list[str], location: LabLocation, reserved_count: int) -> None:
        name, start_time = " + ".join(names), time.monotonic()
        if name in self.report.skipped:
            return
        if not self._has_time(1 + reserved_count):
            self.report.skipped[name] = f"the standard faults have a time limit of {TIME_LIMIT} s"
            return
        try:
            scenario = patches.apply_to_scenario(self._scenario, self._merge_mitigations(names))
            with provision_labs(scenario, location, self._create_reporter(name)) as fleet:
                self.report.trials.append(self._build_trial(names, self._run_load(fleet, scenario, name), name))
            self._trial_seconds = (self._trial_seconds + time.monotonic() - start_time) / 2
        except (InputError, LabError) as error:
            self.report.skipped[name] = str(error)

    def _verify_trial(self, trial: Trial, goal: Goal) -> bool:
        """In a new lab. A patched Envoy config is read from the patched text."""
        request, mitigation, report = self._request, self._merge_mitigations(trial.mitigations), self.report
        scenario, name = patches.apply_to_scenario(self._scenario, mitigation), f"verify {trial.name}"
        changes, manual_steps = patches.patch_files(
            self._scenario, mitigation, request.scenario_path, request.envoy_path
        )
        for change in (change for change in changes if change.path == request.envoy_path):
            if config := find_envoy_config(parse_documents(change.after, str(change.path)), change.path):
                scenario = patches.replace_config(
                    scenario, config.drop_filters(_find_dropped_filters(config, scenario))
                )
        with provision_for_run(scenario, request.location, self._create_reporter(name)) as fleet:
            report.verifications.append(
                self._build_trial(trial.mitigations, self._run_load(fleet, scenario, name), name)
            )
        if report.verifications[-1].problem or not goal.is_met(report.verifications[-1].total):
            return False
        report.recommendation, report.patch = trial.mitigations, "".join(change.diff for change in changes)
        report.manual_steps = manual_steps
        return True

    def _merge_mitigations(self, names: list[str]) -> Mitigation:
        return merge_mitigations([self._mitigations[name] for name in names])

    def _run_load(self, fleet: Fleet, scenario: Scenario, name: str) -> TrialAnalysis:
        if fleet.failures:
            raise LabError("\n".join(f"{host} failed: {cause}" for host, cause in fleet.failures.items()))
        if fleet.has_multiple_labs:
            raise InputError(
                fleet.location.inventory, f"has {len(fleet.labs)} labs; expected 1", "Choose one with: -- --limit HOST"
            )
        path, report_progress = self._directory / _get_directory_name(name), self._create_reporter(name)
        plan = RunPlan.build_for_lab(scenario, self._request.location, self._request.command)
        run_on_lab(fleet.labs[0], plan.scenario, path, plan.command, lambda activity: report_progress("", activity))
        self._run_count += 1
        return TrialAnalysis(path)

    def _build_trial(self, names: list[str], analysis: TrialAnalysis, run_name: str) -> Trial:
        classes = [name for index in self._merge_mitigations(names).backstops for name in self._classes_by_route[index]]
        total, faults = analysis.measure_impacts(self._healthy_p99, classes)
        return Trial(
            mitigations=names,
            directory=_get_directory_name(run_name),
            total=total,
            faults=faults,
            problem=analysis.problem,
        )

    def _create_reporter(self, name: str) -> Callable[[str, str], None]:
        return lambda _, activity: self._show_progress(
            self._run_count, max(self._expected_count, self._run_count + 1), f"{name}: {activity}"
        )


def _build_base_scenario(scenario: Scenario, is_derived: bool) -> Scenario:
    overrides = [f"{key}=" for key in ("steps", "expect", "variants")]
    if not scenario.faults:
        rate = min(scenario.traffic.rate or _DEFAULT_RATE, _MAX_RATE)
        if is_derived:  # It has only the rate that exceeds each limit, which may be too low to measure a short fault.
            rate = max(rate, _DEFAULT_RATE)
        overrides += ["activate=", "traffic.ramp_to=", "traffic.before_edge=", f"traffic.rate={rate:f}/s"]
        faults = _STANDARD_FAULTS if scenario.lab.store == "redis" else re.sub(r".*kill: redis.*", "", _STANDARD_FAULTS)
        overrides += [f"traffic.duration={_STANDARD_DURATION}s", f"faults={faults}"]
    return expand_random_faults(parse_scenario(scenario.dump_resolved(), scenario.name, overrides))


def _find_dropped_filters(config: EnvoyConfig, scenario: Scenario) -> list[str]:
    kept_names = [item.get("name") for item in scenario.config.list_filters()]
    return [str(item.get("name")) for item in config.list_filters() if item.get("name") not in kept_names]


def _get_directory_name(run_name: str) -> str:
    return re.sub(r"[^\w+]+", "-", run_name.replace(" + ", "+")).strip("-")[:200]

"""Runs the eight steps on a lab. Every value in an artifact is observed."""

from collections.abc import Callable
from pathlib import Path

import redis
import requests

from ratelab.errors import InputError, LabError
from ratelab.lab import faults, http
from ratelab.lab.lab import Lab
from ratelab.lab.service import Service
from ratelab.lab.timing import measure_limiter_clock, wait_for_window
from ratelab.progress import ProgressCallback, ignore_progress
from ratelab.scenario import loading
from ratelab.scenario.model import Scenario
from ratelab.storage.run_directory import StepResult
from ratelab.tutorial import artifacts as names
from ratelab.tutorial.artifacts import REQUEST_KEYS, format_values, write_artifacts
from ratelab.tutorial.findings import build_report
from ratelab.tutorial.grading import EXPECTED_LIMITS, STEPS, grade_artifacts

_WINDOW_LENGTH = 3600
_COUNTING_TIME = 10  # seconds for steps 4 and 5, which must fall in one window
_TIMEOUT = 10


def find_incompatibility(scenario: Scenario) -> str | None:
    """Return the setting that keeps the scenario's lab from giving the expected results."""
    default, lab = loading.load_scenario(), scenario.lab
    differences = {
        "other rules": scenario.ruleset.digest != default.ruleset.digest,
        "an Envoy config of your own": scenario.envoy,
        "other routes": [route.dump_envoy_route() for route in scenario.routes]
        != [route.dump_envoy_route() for route in default.routes],
        "one proxy": lab.proxies == 1,
        "on_failure: closed": lab.on_failure == "closed",
        "no shared Redis": lab.store == "memory" or lab.regions > 1 or lab.redis.shards > 1,
        "a limiter_env": lab.limiter_env,
    }
    return next((name for name, differs in differences.items() if differs), None)


def run_steps(
    lab: Lab, directory: Path, reset: bool = True, report_progress: ProgressCallback = ignore_progress
) -> list[StepResult]:
    """Write the artifacts into `directory`, and grade them."""
    if (
        len(lab.get_services("envoy")) < 2
        or not lab.get_services("redis")
        or lab.get_host(lab.get_services("ratelimit")[0]).agent.read_file(names.RULES) is None
    ):
        cause = "the eight steps need two proxies, Redis and rules for the domain edge"
        raise InputError(lab.name, cause, "Run `ratelab up two-envoys` first.")
    if reset:
        report_progress("resetting the lab")
        lab.reset()
    try:
        with lab.connect_redis(lab.find_primaries()[0], _TIMEOUT) as client:
            return _StepRunner(lab, directory, client, report_progress).run_steps(is_first_pass=reset)
    except (requests.RequestException, redis.RedisError) as error:
        raise LabError(f"the steps were aborted, because a service did not respond: {error}") from error


class _StepRunner:
    def __init__(self, lab: Lab, directory: Path, client: redis.Redis, report_progress: ProgressCallback) -> None:
        self._lab, self._directory, self._redis, self._report_progress = lab, directory, client, report_progress
        self._proxies = dict(zip("ab", lab.get_services("envoy"), strict=False))
        self._artifacts: dict[str, str] = {}
        self._defects: dict[int, str] = {}  # by step: those that no artifact shows
        self._redis_count = 0

    def run_steps(self, is_first_pass: bool) -> list[StepResult]:
        actions: list[Callable[[], None]] = [
            self._ping_redis,
            self._copy_rules,
            lambda: self._copy_file(self._proxies["a"], names.ENVOY_A),
            self._read_remaining_quota,
            self._exhaust_global_limit,
            lambda: self._send_round_robin("/local", names.LOCAL),
            self._send_during_outage,
            lambda: self._save_artifact(names.REPORT, build_report(self._artifacts, self._redis_count)),
        ]
        for number, (step, action) in enumerate(zip(STEPS, actions, strict=True), 1):
            self._report_progress(f"step {number}: {step.title}")
            action()
        results = grade_artifacts(self._artifacts, is_first_pass)
        for result in results:
            if defect := self._defects.get(result.number):
                result.observed, result.ok = f"{result.observed}; {defect}", False
        return results

    def _ping_redis(self) -> None:
        pong = "PONG" if self._redis.ping() else ""
        self._save_artifact(names.REDIS, f"{pong}\nsave\n{self._redis.config_get('save')['save']}\n")

    def _copy_rules(self) -> None:
        limiter = self._lab.get_services("ratelimit")[0]
        self._copy_file(limiter, names.RULES)
        listing = http.fetch_url(f"{self._lab.get_url(limiter, 'debug')}/rlconfig", _TIMEOUT).text
        if missing := [label for label in EXPECTED_LIMITS if f"{label}:" not in listing]:
            self._defects[2] = f"/rlconfig does not list {' or '.join(missing)}"

    def _read_remaining_quota(self) -> None:
        self._copy_file(self._proxies["b"], names.ENVOY_B)
        wait_for_window(_WINDOW_LENGTH, _COUNTING_TIME, measure_limiter_clock(self._lab), self._report_progress)
        headers = {proxy: self._send_request(proxy, "/", "pro").headers for proxy in "ab"}
        remaining = {proxy: headers[proxy].get("x-ratelimit-remaining", "") for proxy in headers}
        self._save_artifact(names.REMAINING, format_values(remaining))

    def _exhaust_global_limit(self) -> None:
        initial = self._read_free_counters()
        self._send_round_robin("/", names.GLOBAL)
        final = self._read_free_counters()
        increments = [increment for key in final if (increment := final[key] - initial.get(key, 0))]
        self._redis_count = sum(increments)
        if increments != [len(REQUEST_KEYS)]:
            self._defects[5] = f"Redis counted {self._redis_count} of the requests, under {len(increments)} keys"

    def _send_during_outage(self) -> None:
        prefix, admin_url = "cluster.echo.ratelimit.", self._lab.get_url(self._proxies["a"], "admin")
        try:
            faults.apply_fault(self._lab, "stop", "ratelimit")
            status = self._send_request("a", "/", "free").status_code
            text = http.fetch_url(f"{admin_url}/stats?filter=^{prefix}", _TIMEOUT).text
        finally:
            faults.repair_fault(self._lab, "ratelimit")
        stats = dict(line.removeprefix(prefix).split(": ", 1) for line in text.splitlines())
        values = {"down_code": status, "error": stats.get("error", 0), "allowed": stats.get("failure_mode_allowed", 0)}
        self._save_artifact(names.OUTAGE, format_values(values))

    def _send_round_robin(self, path: str, artifact_name: str) -> None:
        statuses = {key: self._send_request(key[0], path, "free").status_code for key in REQUEST_KEYS}
        self._save_artifact(artifact_name, format_values(statuses))

    def _read_free_counters(self) -> dict[str, int]:
        keys = self._redis.scan_iter("*edge_plan_free_*", count=10_000)
        return {key: int(self._redis.get(key) or 0) for key in keys}

    def _send_request(self, proxy: str, path: str, plan: str) -> requests.Response:
        url = self._lab.get_url(self._proxies[proxy], "listener") + path
        return http.send_request("GET", url, _TIMEOUT, headers={"x-plan": plan})

    def _copy_file(self, service: Service, name: str) -> None:
        if (text := self._lab.get_host(service).agent.read_file(name)) is not None:
            self._save_artifact(name, text)

    def _save_artifact(self, name: str, text: str) -> None:
        self._artifacts[name] = text
        write_artifacts({name: text}, self._directory)

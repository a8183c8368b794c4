"""Change the rules of a running lab: on every limiter, or on none."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import requests

from ansible_collections.ratelab.stack.plugins.module_utils.directory import MANIFEST_PATH
from ratelab.errors import InputError, LabError
from ratelab.lab import rule_files
from ratelab.lab.host import Host
from ratelab.lab.http import fetch_metrics
from ratelab.lab.lab import Lab
from ratelab.lab.service import Service
from ratelab.lab.status import REQUEST_TIMEOUT, fetch_rule_listing
from ratelab.progress import ProgressCallback, ignore_progress
from ratelab.rules import RuleSet, find_bundled_features
from ratelab.scenario.engine import validate_ruleset
from ratelab.scenario.model import RuleSource

_RELOAD_TIMEOUT = 20
_STATS_LAG = 0.4
"""Twice the STATS_FLUSH_INTERVAL of a lab's envoyproxy/ratelimit."""
Files = Mapping[str, str | None]
"""Content by path in the lab directory. None means that the file does not exist."""


class ActivationError(LabError):
    def __init__(self, message: str, rules_unchanged: bool) -> None:
        super().__init__(message)
        self.rules_unchanged = rules_unchanged
        """Whether the previous rules are known to be in force on every limiter."""


@dataclass(frozen=True)
class _LoadedRules:
    fingerprint: frozenset[str]
    """Each worker's digest. For envoyproxy/ratelimit, which has none, the lines of /rlconfig."""
    success_count: float
    error_count: float


def activate_rules(lab: Lab, candidate: RuleSource, report_progress: ProgressCallback = ignore_progress) -> RuleSet:
    """Replace all domains with the candidate's. Return the rules as the limiters hold them."""
    validate_rules(lab, candidate.ruleset)
    ruleset = rule_files.add_probe_domain(candidate.ruleset)
    deletions = dict.fromkeys(map(rule_files.get_rule_path, lab.scenario.ruleset.domains))
    new_files: Files = deletions | rule_files.build_rule_files(candidate.rule_files)
    try:
        old_rules = {limiter: _fetch_loaded_rules(lab, limiter) for limiter in lab.get_services("ratelimit")}
        old_files = {host: _read_files(host, new_files) for host in lab.group_by_host(old_rules)}
    except LabError as error:
        raise ActivationError(f"{error} Nothing was changed.", rules_unchanged=True) from error
    try:
        for host in old_files:
            _write_files(host, new_files)
            if _read_files(host, new_files) != new_files:
                raise LabError(f"The rule files on {host.name} differ from those just written.")
        for limiter in old_rules:
            must_reload = old_files[lab.get_host(limiter)] != new_files
            _confirm_reload(lab, limiter, ruleset, old_rules[limiter], must_reload)
            report_progress(f"{limiter.name} runs the new rules")
    except LabError as error:
        outcome = "Rolled back: every limiter runs the previous rules."
        if unconfirmed := _roll_back(lab, old_files, old_rules):
            outcome = (
                f"Rolled back, but {', '.join(unconfirmed)} did not confirm the previous rules. See `ratelab status`."
            )
        raise ActivationError(f"{error}\n{outcome}", rules_unchanged=not unconfirmed) from error
    except BaseException:
        _roll_back(lab, old_files, old_rules)
        raise
    _update_manifest(lab, candidate)
    return ruleset


def validate_rules(lab: Lab, ruleset: RuleSet) -> None:
    """Reject rules that this lab cannot run."""
    validate_ruleset(ruleset, lab.scenario.lab.timeout)
    for location, feature in find_bundled_features(ruleset) if lab.engine == "upstream" else ():
        raise InputError(location, f"{lab.name} runs envoyproxy/ratelimit, which has no {feature}", "Remove it.")


def _read_files(host: Host, files: Files) -> Files:
    return {path: host.agent.read_file(path) for path in files}


def _write_files(host: Host, files: Files) -> None:
    """Deletions come last."""
    for path, text in sorted(files.items(), key=lambda entry: entry[1] is None):
        if host.agent.read_file(path) != text:
            host.agent.replace_rule_file(path, text)


def _confirm_reload(lab: Lab, limiter: Service, ruleset: RuleSet, previous: _LoadedRules, must_reload: bool) -> None:
    expected = frozenset([ruleset.digest] if lab.engine == "bundled" else ruleset.listing)

    def has_reloaded(loaded: _LoadedRules) -> bool:
        return loaded.fingerprint == expected and (loaded.success_count > previous.success_count or not must_reload)

    if must_reload and lab.engine == "upstream" and previous.fingerprint == expected:
        time.sleep(_STATS_LAG)  # Only the counters show this reload, and an earlier one may not be flushed yet.
    current = _poll_limiter(
        lab, limiter, lambda loaded: has_reloaded(loaded) or loaded.error_count > previous.error_count
    )
    if current.error_count > previous.error_count:
        log_lines = re.findall("Error loading new configuration.*", lab.read_logs(limiter, 1000))
        raise LabError("\n".join([f"{limiter.name} rejected the rules.", *log_lines[-1:]]))
    if not has_reloaded(current):
        advice = "Check runtime/config for files that ratelab did not write."
        raise LabError(f"{limiter.name} still runs other rules after {_RELOAD_TIMEOUT} s. {advice}")


def _roll_back(lab: Lab, old_files: Mapping[Host, Files], old_rules: Mapping[Service, _LoadedRules]) -> list[str]:
    """Return the limiters that did not confirm. An unreachable host does not stop the rollback of the others."""
    for host, files in old_files.items():
        with suppress(LabError):
            _write_files(host, files)

    def is_restored(limiter: Service) -> bool:
        expected = old_rules[limiter].fingerprint
        with suppress(LabError):
            return _poll_limiter(lab, limiter, lambda loaded: loaded.fingerprint == expected).fingerprint == expected
        return False

    return [limiter.name for limiter in old_rules if not is_restored(limiter)]


def _poll_limiter(lab: Lab, limiter: Service, is_done: Callable[[_LoadedRules], bool]) -> _LoadedRules:
    deadline = time.monotonic() + _RELOAD_TIMEOUT
    while not is_done(loaded := _fetch_loaded_rules(lab, limiter)) and time.monotonic() < deadline:
        time.sleep(0.03)
    return loaded


def _fetch_loaded_rules(lab: Lab, limiter: Service) -> _LoadedRules:
    try:
        samples = fetch_metrics(lab.get_url(limiter, "metrics"), REQUEST_TIMEOUT)
        digests = [sample.labels["digest"] for sample in samples if sample.name == "ratelab_rules_info"]
        fingerprint = digests if lab.engine == "bundled" else fetch_rule_listing(lab, limiter)
    except requests.RequestException as error:
        raise LabError(f"{limiter.name} does not respond, so it cannot confirm its rules.") from error
    success_count, error_count = (
        sum(sample.value for sample in samples if sample.name.startswith(f"ratelimit_service_config_load_{outcome}"))
        for outcome in ("success", "error")
    )
    return _LoadedRules(frozenset(fingerprint), success_count, error_count)


def _update_manifest(lab: Lab, candidate: RuleSource) -> None:
    scenario = lab.scenario
    routes = scenario.routes
    if next(iter(candidate.ruleset.domains)) != scenario.domain:  # The proxies still send the previous default domain.
        routes = [route.model_copy(update={"domain": scenario.get_route_domain(route)}) for route in routes]
    resolved = scenario.model_copy(update={"rules": candidate.rules, "routes": routes}).dump_resolved()
    lab.manifest = replace(lab.manifest, scenario=resolved)
    del lab.scenario
    for host in lab.hosts.values():
        host.agent.write_file(MANIFEST_PATH, lab.manifest.dump_json(), 0o600)

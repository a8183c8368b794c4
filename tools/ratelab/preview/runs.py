"""Finds the requests of a recorded run whose outcome would change under candidate rules or another Envoy config.

Both sides are replayed, so the run's faults and network jitter do not appear as changes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from ratelab.envoy.capture import Capture, capture_stand_ins
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.errors import InputError
from ratelab.preview.caveats import find_caveat
from ratelab.preview.decisions import Decider
from ratelab.preview.descriptor_table import list_approximations
from ratelab.preview.matching import Policy
from ratelab.preview.run_descriptors import build_run_policy
from ratelab.preview.stored_rules import diff_stored_rules
from ratelab.rules import Rule, RuleSet
from ratelab.rules.diff import RuleChange
from ratelab.rules.findings import summarize_findings
from ratelab.scenario.candidate import lint_candidate, overlay_rules
from ratelab.scenario.credentials import list_configured_credentials
from ratelab.scenario.model import RuleSource, Scenario
from ratelab.storage.history import scan_history
from ratelab.storage.stored_run import StoredRun

MAX_LISTED_CLIENTS = 10
_CHUNK_SIZE = 1_000_000
_UNDELIVERED = ("not_sent", "unrecorded", "unreachable")
_REJECTIONS = ("limited", "limited in shadow")
_IS_CHANGED = pl.col("before") != pl.col("after")


class Effect(NamedTuple):
    """On a class or a client. Each pair is the count under the run's rules, then under the candidate."""

    subject: str
    requests: int
    changed: int
    limited: tuple[int, int]
    in_shadow: tuple[int, int]


class OutcomeChange(NamedTuple):
    rule: str
    traffic_class: str
    before: str
    after: str
    requests: int


@dataclass(frozen=True)
class RunPreview:
    rule_changes: list[RuleChange]
    caveats: dict[str, str]
    """Why the run cannot test a changed rule, by its label."""
    classes: list[Effect]
    changes: list[OutcomeChange]
    clients: list[Effect]
    """The most affected."""
    affected_client_count: int
    notes: list[str]


class _ReplayResult(NamedTuple):
    decisions: pl.DataFrame
    request_counts: dict[Rule, int]


def list_runs(run: StoredRun) -> list[StoredRun]:
    """The run itself, or each of its variants and hosts."""
    if not run.manifest.has_parts:
        return [run]
    if not run.parts:
        raise InputError(run.directory.path, "none of its variants or hosts was run", "Run it again.")
    return [leaf for part in run.parts.values() for leaf in list_runs(part)]


def preview_run(run: StoredRun, candidate: RuleSource, config: EnvoyConfig | None = None) -> RunPreview:
    scenario, capture = run.clients.scenario, run.clients.capture
    history = scan_history(run.directory.history).select("sent", "proxy", "class", "client", "reason")
    delivered = history.filter(~pl.col("reason").is_in(_UNDELIVERED)).sort("sent", maintain_order=True).collect()
    if delivered.is_empty():
        raise InputError(run.directory.path, "no request of this run reached a proxy", "Name a run that had load.")
    if config and scenario.traffic.is_recorded:
        raise InputError("--envoy", "needs the requests, which a run of recorded traffic does not store", "Use --log.")
    proposed = overlay_rules(scenario, candidate).ruleset
    new_scenario = scenario.replace_config(config) if config else scenario
    new_capture = capture_stand_ins(new_scenario) if config else capture
    distinct = [
        name for name in capture.classes if capture.has_distinct_clients(name) or new_capture.has_distinct_clients(name)
    ]
    # The local filter runs first and does not depend on the rules, so it would reject the same requests.
    rows = delivered.filter(pl.col("reason") != "local").with_columns(
        time=pl.col("sent").dt.epoch("us"),
        client=pl.when(pl.col("class").is_in(distinct)).then("client").otherwise(0),
        store=_select_store(run),
    )
    policies = [build_run_policy(scenario, *side) for side in ((scenario.ruleset, capture), (proposed, new_capture))]
    before, after = (_replay_policy(policy, rows) for policy in policies)
    rows = rows.hstack(before.decisions.rename({"outcome": "before", "rule": "rule_before"}))
    rows = rows.hstack(after.decisions.rename({"outcome": "after", "rule": "rule_after"}))
    classes = {row["class"]: row for row in _count_effects(rows, "class").iter_rows(named=True)}
    changed_clients = (
        rows.filter(_IS_CHANGED)
        .group_by("class", "client")
        .len()
        .sort("len", "class", "client", descending=[True, False, False])
    )
    most_affected = changed_clients.head(MAX_LISTED_CLIENTS).join(rows, ["class", "client"], maintain_order="left")
    rule_changes = diff_stored_rules(scenario, proposed)
    changed_rules = [change.rule for change in rule_changes] + _list_affected_rules(proposed, capture, new_capture)
    counts, seconds = (
        before.request_counts | after.request_counts,
        (delivered["sent"][-1] - delivered["sent"][0]).total_seconds(),
    )
    return RunPreview(
        rule_changes,
        caveats={rule.label: text for rule in changed_rules if (text := find_caveat(rule, counts[rule], seconds))},
        classes=[_build_effect(name, classes[name]) for name in scenario.traffic.mix if name in classes],
        changes=list(_list_changes(rows)),
        clients=[
            _build_effect(_format_client(capture, row), row)
            for row in _count_effects(most_affected, "class", "client").iter_rows(named=True)
        ],
        affected_client_count=len(changed_clients),
        notes=[
            *summarize_findings(lint_candidate(new_scenario, candidate)),
            *list_approximations(policies[1].shapes, bool(config and new_capture.local_limits)),
            *_list_notes(scenario, delivered, rows),
        ],
    )


def _list_affected_rules(ruleset: RuleSet, capture: Capture, new_capture: Capture) -> list[Rule]:
    """The rules of the classes whose descriptors differ in the new Envoy config."""
    requests = (
        (name, client)
        for name, (requests, _) in new_capture.classes.items()
        for client in range(len(requests) if new_capture is not capture else 0)
        if capture.get_request(name, client).descriptors != new_capture.get_request(name, client).descriptors
    )
    traces = (side.trace_client(name, client, ruleset) for name, client in requests for side in (capture, new_capture))
    matched = {match.rule for trace in traces for match in trace.matches if match}
    return [rule for rule in ruleset.rules if rule in matched]


def _select_store(run: StoredRun) -> pl.Expr:
    """Each region has a Redis. Limiters that count in memory each have a store, and are called round-robin."""
    if run.clients.scenario.lab.store == "memory":
        return pl.int_range(pl.len()).over("proxy") % max(len(run.manifest.get_services("ratelimit")), 1)
    regions = {proxy.name: proxy.region for proxy in run.manifest.get_services("envoy")}
    return pl.col("proxy").replace_strict(regions)


def _replay_policy(policy: Policy, rows: pl.DataFrame) -> _ReplayResult:
    chunks = list(rows.iter_slices(_CHUNK_SIZE)) or [rows]
    decider, decisions = Decider(policy, chunks), []
    counts = dict.fromkeys(decider.rules, 0)
    for requests in chunks:
        descriptors = decider.decide_descriptors(requests)
        decisions.append(decider.decide_requests(descriptors, len(requests)))
        for index, count in descriptors["rule"].drop_nulls().value_counts().iter_rows():
            counts[decider.rules[index]] += count
    return _ReplayResult(pl.concat(decisions), counts)


def _count_effects(rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
    columns = {"requests": pl.lit(True), "changed": _IS_CHANGED}
    columns |= {f"{outcome} {side}": pl.col(side) == outcome for outcome in _REJECTIONS for side in ("before", "after")}
    return rows.select(*keys, **columns).group_by(keys, maintain_order=True).sum()


def _build_effect(subject: str, row: dict[str, Any]) -> Effect:
    limited, in_shadow = ((row[f"{outcome} before"], row[f"{outcome} after"]) for outcome in _REJECTIONS)
    return Effect(subject, row["requests"], row["changed"], limited, in_shadow)


def _list_changes(rows: pl.DataFrame) -> Iterator[OutcomeChange]:
    rule = (
        pl.when(pl.col("before") == "limited").then("rule_before").otherwise(pl.coalesce("rule_after", "rule_before"))
    )
    counts = rows.filter(_IS_CHANGED).group_by(rule.alias("rule"), "class", "before", "after").len()
    return map(OutcomeChange._make, counts.sort("rule", "class", "before", "after").iter_rows())


def _format_client(capture: Capture, row: dict[str, Any]) -> str:
    descriptors = capture.get_request(row["class"], row["client"]).descriptors
    entries = dict.fromkeys(f"{key}={value}" for descriptor in descriptors for key, value in descriptor.entries)
    return f"{row['class']}: {', '.join(entries)}"


def _list_notes(scenario: Scenario, delivered: pl.DataFrame, rows: pl.DataFrame) -> Iterator[str]:
    if local_count := len(delivered) - len(rows):
        yield f"Local limits rejected another {local_count:,} requests, before any rule was applied."
    recorded, replayed = (rows["reason"] == "global").sum(), (rows["before"] == "limited").sum()
    if recorded != replayed:
        yield (
            f"The run's rules limit {replayed:,} requests in this replay, and limited {recorded:,} in the run itself. "
            "A replay starts with empty counters, and has no faults and no network."
        )
    if scenario.activate:
        yield "The run changed its rules midway. The candidate is compared with the initial rules."
    has_secrets = any(traffic_class.has_secrets for traffic_class in scenario.traffic.mix.values())
    if has_secrets or scenario.traffic.is_recorded or any(list_configured_credentials(scenario)):
        yield "Secrets and recorded clients are stored as hashes, so a rule that names such a value matches nothing."

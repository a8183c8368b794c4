"""The findings of a result: likely causes, derived from the symptoms of common mistakes."""

from collections.abc import Iterator

import numpy as np

from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.metrics import measure_clock_skew
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import NO_HEADER
from ratelab.analysis.unmatched_requests import diagnose_unlimited_requests
from ratelab.envoy_config.buckets import DEFAULT_MAX_DYNAMIC_DESCRIPTORS
from ratelab.formatting import format_count, format_duration
from ratelab.outcomes import ANSWERED, DECIDED, Reason
from ratelab.scenario.review import STOP_INCREMENT_VARIABLE
from ratelab.storage.client_index import CounterSpec
from ratelab.storage.result import Result

MAX_SEND_LAG = 0.1  # seconds
_IGNORED_ADDRESS = "With use_remote_address: true, Envoy ignores x-forwarded-for, and all clients share one address."
_IGNORED_COST = "Envoy ignores hits_addend on a route action: move rate_limits under typed_per_filter_config."


def diagnose_run(context: AnalysisContext, result: Result) -> list[str]:
    run, failed = context.run, {check.name for check in result.checks if check.verdict == "fail"}
    has_leak = bool(failed & {"shared_limit", "one_counter"})
    findings = list(_diagnose_drift(context))
    for spec in run.get_specs("enforcing"):
        findings += _diagnose_cost(run, spec) if has_leak else ()
        findings += _diagnose_wildcards(spec, has_leak)
    findings += _diagnose_lost_counts(context, result, failed)
    findings += _diagnose_modes(run, result)
    findings += _diagnose_local_filter(run) if "per_proxy_limit" in failed else ()
    findings += diagnose_unlimited_requests(run, has_leak or "limit_exercised" in failed)
    has_false_rejections = len(context.rejections.unexplained_rows) > 0
    findings += _diagnose_false_rejections(run) if has_false_rejections else _diagnose_wasted_quota(context)
    findings += _diagnose_inherited_limit(run)
    if result.verdict != "pass" and result.lag and result.lag.max > MAX_SEND_LAG:
        findings.append(
            f"The load generator fell {format_duration(result.lag.max)} behind, so its host was short of CPU."
            " Lower the rate, or find the highest that holds with `ratelab capacity`."
        )
    return list(dict.fromkeys(findings))


def _diagnose_drift(context: AnalysisContext) -> Iterator[str]:
    for spec, _, _ in context.drifts:
        if spec.rule and any(key.endswith("remote_address") and value for key, value in spec.rule.path):
            yield f"The requests for {spec.name} may have matched another rule. {_IGNORED_ADDRESS}"


def _diagnose_cost(run: RunData, spec: CounterSpec) -> Iterator[str]:
    if (cost := int(spec.entries[:, 2].min())) <= 1:
        return
    if not run.timeline.count_reasons([Reason.WITHIN_LIMIT]):
        yield f"Requests should cost {cost:,} of {spec.name}, and may have been charged 1. {_IGNORED_COST}"
    for batch in run.increments.iterate(spec, run.timeline.select_reasons(DECIDED)):
        increments = batch[run.select_described(spec, batch)]
        remaining = run.timeline.remaining[increments.row]
        steps = np.diff(np.unique((increments.counter.astype(np.int64) << 33 | remaining)[remaining > 0]))
        if spec.window.is_upstream_compatible and (steps == 1).any():
            yield f"Requests that should cost {cost:,} were charged 1 to {spec.name}. {_IGNORED_COST}"


def _diagnose_wildcards(spec: CounterSpec, has_leak: bool) -> Iterator[str]:
    for pattern in (value for _, value in spec.rule.path if "*" in value) if spec.rule else ():
        if pattern not in next(iter(spec.counters)):
            if len(spec.counters) > 1:
                fix = "For one quota, set share_threshold: true."
                yield f"{len(spec.counters):,} counters match {pattern}, each with its own quota. {fix}"
        elif has_leak:
            yield f"{spec.name} has one counter only if the deployed rule has share_threshold: true."


def _diagnose_lost_counts(context: AnalysisContext, result: Result, failed: set[str]) -> Iterator[str]:
    run, has_leak = context.run, bool(failed & {"shared_limit", "one_counter"})
    if result.redis and (evictions := result.redis.evictions):
        yield f"Redis evicted {format_count(evictions, 'key')}, and each came back with fresh quota. Raise maxmemory."
    elif unexpected_keys := context.redis.unexpected_keys:
        yield (
            f"Redis holds {unexpected_keys[0]}, which no request should increment. A limiter uses another key prefix"
            " or other rules, or a proxy sends other descriptors."
        )
    elif has_leak and context.redis.mismatches and not run.timeline.count_reasons([Reason.UNMARKED]):
        yield "Redis holds less than was admitted, so a counter was deleted or lost in the middle of its window."
    elif has_leak and run.has_private_counters:
        count = run.limiter_count
        yield f"Each of the {count} limiters counts in its own memory, so together they admit up to {count} limits."
    elif run.is_external and "one_counter" in failed:
        yield (
            "One quota is counted in more than one place. Give every limiter the same Redis and the same key prefix,"
            " and every proxy the same actions."
        )


def _diagnose_modes(run: RunData, result: Result) -> Iterator[str]:
    if skew := measure_clock_skew(run):
        clocks = run.manifest.clocks
        yield (
            f"The clock of {max(clocks, key=lambda name: clocks[name].offset)} is {skew * 1000:,.0f} ms ahead. That"
            f" skew opens each window early: {result.figures['admitted_early']:,} requests were admitted after their"
            " window's quota was exhausted."
        )
    if decision_count := result.figures.get("decided_by_fallback"):
        decisions = format_count(decision_count, "decision")
        yield f"The limiters were degraded: they made {decisions} in fallback, each with a full quota of its own."
    if rejection_count := result.figures.get("would_refuse"):
        yield f"Rules in shadow mode would have rejected {format_count(rejection_count, 'request')}."


def _diagnose_local_filter(run: RunData) -> Iterator[str]:
    totals = run.envoy_totals
    if totals and totals.local_over > totals.local_refused:
        over_limit = format_count(totals.local_over, "request")
        yield f"The local filter found {over_limit} over its limit, and lacks filter_enforced."
        return
    if not run.timeline.count_reasons([Reason.LOCAL]) and not (totals and totals.local_checked):
        yield "The local filter rejected nothing. It does nothing without both filter_enabled and filter_enforced."
    elif run.is_external:
        yield "Each Envoy has its own buckets. If a target is a load balancer, pass each Envoy behind it as a --target."
    capacity = min(
        [DEFAULT_MAX_DYNAMIC_DESCRIPTORS, *(limit.max_buckets for limit in run.clients.capture.local_limits)]
    )
    for spec in run.get_specs("local"):
        if len(spec.counters) > capacity:
            yield (
                f"{len(spec.counters):,} clients came to {spec.name}. Envoy keeps only max_dynamic_descriptors of their"
                f" buckets, {DEFAULT_MAX_DYNAMIC_DESCRIPTORS} by default, and an evicted client gets a full bucket."
            )


def _diagnose_false_rejections(run: RunData) -> Iterator[str]:
    if run.transition and run.scenario.lab.is_enabled("LOCAL_CACHE_SIZE_IN_BYTES"):
        yield (
            "With LOCAL_CACHE_SIZE_IN_BYTES, a limiter rejects a key that was over its limit until the window ends,"
            " even if the limit is raised."
        )
    if not run.is_external:
        return
    if run.envoy_totals and (surplus := run.envoy_totals.requests - run.timeline.count_reasons(ANSWERED)) > 0:
        yield f"Envoy handled {format_count(surplus, 'request')} from other clients, which may use the same counters."
    if any("x-forwarded-for" in traffic_class.headers for traffic_class in run.scenario.traffic.mix.values()):
        yield _IGNORED_ADDRESS


def _diagnose_wasted_quota(context: AnalysisContext) -> Iterator[str]:
    run, limits = context.run, context.run.timeline.limit
    has_headers = run.timeline.select_reasons([Reason.GLOBAL]) & (limits != NO_HEADER)
    for spec in (
        run.get_specs("enforcing")
        if not run.scenario.lab.modes.stop_when_over and run.clients.has_one_call_per_request
        else ()
    ):
        if not spec.window.counts_rejections or spec.entries[:, 3].all():
            continue
        # The headers name the limit that rejected. Without them, it was another if this one had quota left.
        batches = run.increments.iterate(spec, has_headers)
        header_count = sum(
            int((~batch.is_only_limit & (limits[batch.row] != spec.window.limit)).sum()) for batch in batches
        )
        if count := max(header_count, context.rejections.wasted_counts[spec]):
            yield (
                f"{format_count(count, 'request')} that another limit rejected still incremented {spec.name}."
                f" {STOP_INCREMENT_VARIABLE}=true prevents that."
            )


def _diagnose_inherited_limit(run: RunData) -> Iterator[str]:
    timeline = run.timeline
    is_exempt = run.clients.get_property("unmarked_reason", timeline.client) == Reason.NO_GLOBAL_LIMIT
    if len(rows := np.flatnonzero(is_exempt & ((timeline.limit != NO_HEADER) | (timeline.reason == Reason.GLOBAL)))):
        yield (
            f"A global limit applies to {run.class_names[timeline.class_index[rows[0]]]}, whose route has none."
            " rate_limits on the virtual host apply to every route that has none of its own."
        )

"""The sentences that summarize a result. The terminal, HTML, Markdown and JUnit output share them."""

from collections.abc import Iterator

from ratelab.formatting import conjugate_be, format_count, format_duration, format_list
from ratelab.report.run_tree import collect_failures, collect_runs, has_parts
from ratelab.storage.result import FaultCost, Incident, Limit, OutcomeCounts, Result

_ENGINE_LABELS = {
    "bundled": "the bundled limiter",
    "upstream": "envoyproxy/ratelimit",
    "external": "an external deployment",
}
MAX_DESCRIBED_INCIDENTS = 2
"""A summary shows a larger number as a table."""


def format_headline(result: Result) -> str:
    """How many limits were verified, and what decided the verdict."""
    if has_parts(result):
        return _format_run_verdicts(result)
    coverage = f"{count_verified_limits(result):,} of {len(result.coverage):,} limits verified"
    if result.verdict != "pass":
        names = [check.name for check in result.checks if check.verdict == result.verdict and not check.expected]
        predicate = "failed" if result.verdict == "fail" else f"{conjugate_be(len(names))} inconclusive"
        return f"Check{'s' if names[1:] else ''} {format_list(names, 3)} {predicate}; {coverage}."
    if names := [check.name for check in result.checks if check.expected == "fail"]:
        return f"As the scenario expects, {format_list(names, 3)} failed; {coverage}."
    caveat = next(_generate_caveats(result), None)
    return f"{coverage}, but {caveat}." if caveat else f"{coverage}."


def count_verified_limits(run: Result) -> int:
    return sum(limit.verdict == "pass" for limit in run.coverage)


def describe_totals(run: Result) -> str:
    totals = run.totals
    if not totals.planned:
        return "The run ended before any request was sent."
    outcomes = _format_nonzero(
        (totals.allowed, "{be} allowed"),
        (totals.limited, "{be} rate limited"),
        (totals.failed_open, "failed open"),
        (totals.failed_closed, "failed closed"),
        (totals.error, "ended in an error"),
        (totals.dropped, "{be} not sent"),
    )
    requests, proxies = format_count(totals.planned, "request"), format_count(len(run.proxies), "proxy", "proxies")
    return f"Of {requests} to {proxies} in {format_duration(run.seconds)}, {outcomes}."


def describe_events(run: Result) -> Iterator[str]:
    """What changed the quota during the run, and what was admitted beyond it."""
    if activation := run.activation:
        period = f"from {activation.began:,.1f} s to {activation.ended:,.1f} s"
        outcome = f"failed: {activation.error.rstrip('.')}" if activation.error else "succeeded"
        yield f"The activation of new rules, {period}, {outcome}."
    for limit in get_busiest_limits(run, 3):
        if limit.algorithm == "fixed_window" and len(times := find_window_boundaries(run, limit, 2)) == 1:
            yield f"The load crossed a window boundary at {times[0]:,.1f} s, which renewed the quota of {limit.name}."
    if len(run.incidents) <= MAX_DESCRIBED_INCIDENTS:
        yield from (describe_incident(run, incident) for incident in run.incidents)
    if retry_count := run.figures.get("limiter_retries"):
        repeats = run.figures.get("counted_twice")
        suffix = "" if repeats is None else f", which counted at least {format_count(repeats, 'request')} twice"
        yield f"Envoy retried {format_count(retry_count, 'limiter call')}{suffix}."
    if total := run.totals.admitted_beyond_quota:
        lower_bound, upper_bound = run.beyond_quota_bounds
        bounds = f" ({lower_bound:,} to {upper_bound:,} depending on timing)" if lower_bound < upper_bound else ""
        shares = (
            f"{share.requests:,} of class {share.traffic_class} (rule {share.rule})" for share in run.beyond_quota
        )
        yield f"In all, {total:,} {conjugate_be(total)} admitted beyond quota{bounds}: {format_list(shares, 4)}."


def describe_run(run: Result) -> list[str]:
    limits = [_describe_limit(run, limit) for limit in get_busiest_limits(run, 3)]
    return [describe_totals(run), *limits, *describe_events(run)]


def describe_incident(run: Result, incident: Incident) -> str:
    faults = merge_steps([run.faults[index] for index in incident.faults])
    costs = _format_nonzero(
        (incident.failed_open, "failed open"),
        (incident.failed_closed, "failed closed"),
        (incident.errors, "got no response"),
        (incident.api_errors, "got an error in place of the API's response"),
        (incident.admitted_beyond_quota, "{be} admitted beyond quota"),
    )
    timeline = format_list(f"{format_fault(fault)} {_format_period(run, fault)}" for fault in faults)
    sentences = [f"{'Overlapping faults' if len(faults) > 1 else 'Fault'} {timeline}: {costs or 'no request failed'}."]
    if latency := incident.latency:
        sentences.append(f"Latency was {format_duration(latency.p50)} (median), {format_duration(latency.p99)} (p99).")
    for fault in faults:
        if fault.failover is not None:
            sentences.append(f"A replica was promoted at {fault.failover:,.1f} s.")
        if fault.recovery_seconds is not None:
            event = "repair" if fault.failover is None else "failover"
            sentences.append(f"Recovery took {format_duration(fault.recovery_seconds)} after the {event}.")
    if incident.granted_again:
        sentences.append(f"Counters were lost, so a spent quota of {incident.granted_again:,} was granted again.")
    return " ".join(sentences)


def merge_steps(costs: list[FaultCost]) -> list[FaultCost]:
    """One entry for each fault, with the period and the longest recovery of all its kills or replicas."""
    merged: dict[object, FaultCost] = {}
    for cost in costs:
        first = merged.setdefault(key := id(cost) if cost.index is None else cost.index, cost)
        recoveries = [step.recovery_seconds for step in (first, cost) if step.recovery_seconds is not None]
        merged[key] = cost.model_copy(update={"began": first.began, "recovery_seconds": max(recoveries, default=None)})
    return list(merged.values())


def describe_recovery_engine(result: Result) -> tuple[str, str] | None:
    """Which engine the fault costs apply to, and the command that measures upstream's if no run did."""
    runs = collect_runs(result).values()
    commands = {run.engine: run.command for run in reversed(runs) if run.faults}
    if not commands:
        return None
    if commands.keys() == {"external"}:
        is_inferred = any(fault.index is None for run in runs for fault in run.faults)
        note = "These outages are inferred from the responses, which do not identify the failed service."
        return (note, "") if is_inferred else None
    if "upstream" in commands or any(run.needs_bundled for run in runs):
        return f"Recovery time depends on the engine, here {format_engines(result)}.", ""
    command = f"{commands['bundled']} --ratelimit BINARY"
    return "Recovery time depends on the engine. To measure it for envoyproxy/ratelimit:", command


def format_engines(result: Result) -> str:
    engines = [run.engine for run in collect_runs(result).values()] or [result.engine]
    return format_list(_ENGINE_LABELS[engine] for engine in dict.fromkeys(engines))


def format_fault(fault: FaultCost) -> str:
    return fault.action if fault.action == "outage" else f"{fault.action} {fault.target}"


def format_incident(run: Result, incident: Incident) -> str:
    return format_list(dict.fromkeys(format_fault(run.faults[index]) for index in incident.faults), 3)


def format_limit(run: Result, limit: Limit, class_name: str | None = None) -> str:
    """With `class_name`, only the counters of that traffic class are counted."""
    return f"{_format_quota(run, limit, class_name)}, {_get_scope(limit)}"


def get_fault_end(fault: FaultCost) -> float | None:
    """After a failover, service resumes without a repair."""
    return fault.repaired if fault.failover is None else fault.ended


def get_busiest_limits(run: Result, max_count: int) -> list[Limit]:
    """Partial limits are excluded, because the counts of their classes do not describe them."""
    limits = (limit for limit in run.limits if not limit.partial)
    return sorted(limits, key=lambda limit: -sum_class_counts(limit, run.classes).planned)[:max_count]


def sum_class_counts(limit: Limit, classes: dict[str, OutcomeCounts]) -> OutcomeCounts:
    return OutcomeCounts.from_sum(classes[name] for name in limit.classes)


def find_window_boundaries(run: Result, limit: Limit, max_count: int) -> list[float]:
    """The first `max_count` that the load crossed. Only fixed and sliding windows are aligned to the clock."""
    if not limit.algorithm.endswith("_window"):
        return []
    first = limit.window - (run.started or 0) % limit.window
    return [time for index in range(max_count) if (time := first + index * limit.window) < run.seconds]


def _get_scope(limit: Limit) -> str:
    return "local" if limit.scope == "per_proxy" else "shadow" if limit.shadow else "global"


def _format_quota(run: Result, limit: Limit, class_name: str | None = None) -> str:
    counter_count = limit.counters if class_name is None else limit.class_counters[class_name]
    if limit.scope == "per_proxy":
        counter_count //= len(run.proxies)
    text = f"{limit.quota} in each of {counter_count:,} counters" if counter_count > 1 else limit.quota
    if limit.cost != 1:
        text += " at varying cost" if limit.cost is None else f" at a cost of {limit.cost:,}"
    if limit.since is not None:
        return f"{text} from {limit.since:,.1f} s"
    return text if limit.until is None else f"{text} until {limit.until:,.1f} s"


def _describe_limit(run: Result, limit: Limit) -> str:
    subject = f"The {_get_scope(limit)} limit on {format_list(limit.classes, 3)} is {_format_quota(run, limit)}"
    if limit.since is not None or limit.until is not None:
        return f"{subject}."
    counts = sum_class_counts(limit, run.classes)
    text = f"{counts.allowed:,} of {format_count(counts.planned, 'request')} {conjugate_be(counts.allowed)} allowed"
    if limit.scope == "per_proxy" and len(run.proxies) > 1:
        shares = [sum_class_counts(limit, classes).allowed for classes in run.proxies.values()]
        text += f", {' to '.join(f'{share:,}' for share in sorted({min(shares), max(shares)}))} at each proxy"
    if counts.failed_open:
        text += f", and {counts.failed_open:,} failed open"
    return f"{subject}: {text}."


def _format_period(run: Result, fault: FaultCost) -> str:
    start, end = "the start" if fault.began <= 0 else f"{fault.began:,.1f} s", get_fault_end(fault)
    return f"from {start} to {'the end' if end is None or end >= run.seconds else f'{end:,.1f} s'}"


def _format_nonzero(*clauses: tuple[int, str]) -> str:
    """Joins `(count, predicate)` pairs into `3 were allowed and 1 failed open`."""
    texts = [f"{count:,} {predicate.format(be=conjugate_be(count))}" for count, predicate in clauses if count]
    return format_list(texts) if texts else ""


def _generate_caveats(run: Result) -> Iterator[str]:
    """The costs that the headline of a pass must state, most severe first."""
    for count, predicate in (
        (run.totals.admitted_beyond_quota, "{be} admitted beyond quota"),
        (run.totals.failed_open, "failed open"),
        (run.totals.failed_closed, "failed closed"),
        (run.figures.get("decided_by_fallback", 0), "{be} decided in fallback"),
        (run.figures.get("admitted_early", 0), "{be} admitted early because of clock skew"),
    ):
        if count:
            yield f"{format_count(count, 'request')} {predicate.format(be=conjugate_be(count))}"


def _format_run_verdicts(result: Result) -> str:
    runs, failure_count = collect_runs(result).values(), len(collect_failures(result))
    verdicts = [run.verdict for run in runs]
    outcomes = _format_nonzero(
        (verdicts.count("pass"), "passed"),
        (verdicts.count("fail"), "failed"),
        (verdicts.count("inconclusive"), "{be} inconclusive"),
        (failure_count, "could not be run"),
    )
    text = f"Of {format_count(len(runs) + failure_count, 'run')}, {outcomes}"
    if result.verdict == "pass" and len(runs) > 1:
        text = "Both runs passed" if len(runs) == 2 else f"All {len(runs):,} runs passed"
    if limit_count := sum(len(run.coverage) for run in runs):
        text += f"; {sum(map(count_verified_limits, runs)):,} of {limit_count:,} limits verified"
    return f"{text}."

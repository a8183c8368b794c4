"""Assembles the result of a stored run."""

from collections import Counter

from ratelab.analysis import summary
from ratelab.analysis.alerts import evaluate_alerts
from ratelab.analysis.baseline import compare_with_baseline
from ratelab.analysis.checks import evaluate_checks
from ratelab.analysis.context import AnalysisContext
from ratelab.analysis.diagnosis import diagnose_run
from ratelab.analysis.expectations import evaluate_expectations, summarize_expectations
from ratelab.analysis.fault_costs import compute_fault_costs
from ratelab.analysis.metrics import compute_figures
from ratelab.analysis.redis_usage import summarize_redis
from ratelab.analysis.run_data import RunData
from ratelab.analysis.timeline import convert_range
from ratelab.scenario.engine import find_bundled_only_features
from ratelab.storage.result import OutcomeCounts, QuotaExcess, Result, RuleActivation, get_worst_verdict
from ratelab.storage.stored_run import StoredRun


def analyze_run(stored: StoredRun) -> Result:
    manifest, scenario = stored.manifest, stored.clients.scenario
    result = Result(
        verdict="inconclusive",
        scenario=scenario.name,
        description=scenario.description,
        engine=manifest.engine,
        command=manifest.command,
    )
    if manifest.has_parts:
        result.parts = {name: analyze_run(part) for name, part in stored.parts.items()}
        unstarted = [name for name in manifest.parts if name not in stored.parts]
        result.failures = dict.fromkeys(unstarted, "the run ended before this part started") | manifest.failures
        result.totals = OutcomeCounts.from_sum(part.totals for part in result.parts.values())
        verdicts = [part.verdict for part in result.parts.values()]
        result.verdict = get_worst_verdict([*verdicts, "inconclusive"] if result.failures else verdicts)
        return result
    context = AnalysisContext(RunData(stored))
    _add_measurements(result, context)
    result.checks = evaluate_checks(context)
    result.expectations = evaluate_expectations(context.run, result)
    result.checks.append(summarize_expectations(scenario.expect, result))
    if baseline := stored.directory.read_baseline():
        result.checks.append(compare_with_baseline(context.run, result, baseline))
    result.verdict = get_worst_verdict(check.verdict for check in result.checks if not check.expected)
    result.findings = diagnose_run(context, result)
    return result


def _add_measurements(result: Result, context: AnalysisContext) -> None:
    run, quota = context.run, context.quota
    result.needs_bundled = any(find_bundled_only_features(run.scenario))
    result.started, result.seconds = run.manifest.start, run.get_offset(run.end)
    result.steps, result.services, result.versions = run.manifest.steps, run.manifest.services, run.manifest.versions
    result.config_changes = run.manifest.config_changes
    result.proxies = summary.count_outcomes(run, quota.rows)
    result.classes = {
        name: OutcomeCounts.from_sum(classes[name] for classes in result.proxies.values()) for name in run.class_names
    }
    result.totals = OutcomeCounts.from_sum(result.classes.values())
    result.reasons = summary.count_reasons(run)
    excess_counts = Counter(zip(run.timeline.class_index[quota.rows].tolist(), quota.rules, strict=True))
    result.beyond_quota = [
        QuotaExcess(traffic_class=run.class_names[class_index], rule=rule, requests=count)
        for (class_index, rule), count in excess_counts.most_common()
    ]
    result.beyond_quota_bounds = quota.bounds
    result.limits, result.coverage = summary.summarize_limits(run), context.coverage
    result.faults, result.incidents = compute_fault_costs(run, quota.rows, context.redis.late_counts)
    evaluate_alerts(run, result.incidents)
    if event := run.clients.activation:
        began, ended = map(run.get_offset, convert_range(event.span))
        result.activation = RuleActivation(began=began, ended=ended, error=event.error)
    result.api_arrivals, result.redis = summary.collect_api_arrivals(run), summarize_redis(run)
    result.figures = compute_figures(run, result.faults, result.api_arrivals, quota.shadow_rejection_count)
    result.latency, result.lag = summary.summarize_latencies(run), summary.summarize_lag(run)

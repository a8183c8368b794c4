"""Renders samples in the Prometheus text format. Metrics named `ratelimit_*` are envoyproxy/ratelimit's."""

from collections import defaultdict
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from ratelab.limiter.metrics import Sample

# prometheus_client appends `_total` to a counter's name, and upstream's counters lack that suffix. They are declared
# with the type "unknown", which `render_metrics` corrects.
_UPSTREAM_COUNTER = "unknown"
_FAMILIES = {
    "ratelimit_service_rate_limit_total_hits": (_UPSTREAM_COUNTER, "Cost of the descriptors that matched a rule."),
    "ratelimit_service_rate_limit_within_limit": (_UPSTREAM_COUNTER, "Cost within the limit."),
    "ratelimit_service_rate_limit_near_limit": (_UPSTREAM_COUNTER, "Cost between NEAR_LIMIT_RATIO and the limit."),
    "ratelimit_service_rate_limit_over_limit": (_UPSTREAM_COUNTER, "Cost over the limit."),
    "ratelimit_service_rate_limit_shadow_mode": (_UPSTREAM_COUNTER, "Cost over the limit of a rule in shadow mode."),
    "ratelimit_service_rate_limit_total_negative_hits": (_UPSTREAM_COUNTER, "Cost that was asked to be refunded."),
    "ratelimit_service_global_shadow_mode": (_UPSTREAM_COUNTER, "Requests admitted only because of SHADOW_MODE."),
    "ratelimit_service_config_load_success": (_UPSTREAM_COUNTER, "Successful rule loads."),
    "ratelimit_service_config_load_error": (_UPSTREAM_COUNTER, "Failed rule loads."),
    "ratelimit_service_should_rate_limit_error": (_UPSTREAM_COUNTER, "Requests that ended in an error."),
    "ratelimit_service_total_requests": (_UPSTREAM_COUNTER, "gRPC requests."),
    "ratelimit_service_response_time_seconds": ("histogram", "Response time of gRPC requests."),
    "ratelab_decisions": ("counter", "Descriptors that matched a limit, by decision."),
    "ratelab_unmatched": ("counter", "Descriptors that matched no limit."),
    "ratelab_redis_latency_seconds": ("histogram", "Redis response time, of one command at a time."),
    "ratelab_calls_in_flight": ("gauge", "Requests that are waiting for Redis."),
    "ratelab_store_unhealthy": ("gauge", "Workers that cannot use their store, by reason."),
    "ratelab_fallback_active": ("gauge", "Whether decisions come from the fallback."),
    "ratelab_memory_entries": ("gauge", "Counters in memory."),
    "ratelab_memory_max_entries": ("gauge", "Maximum number of counters in memory."),
    "ratelab_rules_stale": ("gauge", "Workers that rejected the rule files and keep the previous rules."),
    "ratelab_rules_info": ("gauge", "Workers by the digest of their active rules."),
}


class _SampleCollector(Collector):
    """Sums the samples of each series, which may come from several workers or rules."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._totals: dict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for name, labels, value in samples:
            self._totals[name, tuple(label for label in labels.items() if label[1])] += value

    def collect(self) -> list[Metric]:
        families = {name: Metric(name, help_text, metric_type) for name, (metric_type, help_text) in _FAMILIES.items()}
        for (name, labels), value in self._totals.items():
            families[name if name in families else name.rpartition("_")[0]].add_sample(name, dict(labels), value)
        return [family for family in families.values() if family.samples]


def render_metrics(samples: Iterable[Sample]) -> str:
    return generate_latest(_SampleCollector(samples)).decode().replace(" untyped\n", " counter\n")

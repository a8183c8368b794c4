"""Metric values, as plain integers. prometheus_client's own counters take a lock for each increment."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import TypeAlias

from ratelab.algorithms.decision import CounterIncrement, CounterState
from ratelab.rules import Entries, Rule
from ratelab.rules.model import shorten_key

Sample: TypeAlias = tuple[str, dict[str, str], float]  # name, labels, value

MAX_LABEL_SETS = 20_000
RULE_COUNTERS = ("total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode", "total_negative_hits")
BUCKET_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")


class LatencyHistogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_BOUNDS, seconds)] += 1
        self.sum += seconds

    def collect_samples(self, name: str, **labels: str) -> Iterator[Sample]:
        for bound, count in zip((*BUCKET_BOUNDS, "+Inf"), accumulate(self.counts), strict=True):
            yield f"{name}_bucket", labels | {"le": str(bound)}, count
        yield f"{name}_sum", labels, self.sum
        yield f"{name}_count", labels, sum(self.counts)


class RuleMetrics:
    """The decisions of one rule in one store."""

    def __init__(self, label: str, store: str, near_limit_ratio: float) -> None:
        self.label, self.store, self.near_limit_ratio = label, store, near_limit_ratio
        self.total_hits = self.within_limit = self.near_limit = self.over_limit = self.shadow_mode = 0
        self.total_negative_hits = self.allow_count = 0
        self.other_decisions: Counter[tuple[str, str, str]] = Counter()  # by decision, reason and window

    def record_decision(self, increment: CounterIncrement, state: CounterState, is_rejected: bool) -> None:
        rule, _, cost = increment
        if cost < 0:
            self.total_negative_hits -= cost
            return
        remaining, window = state[0], rule.windows[state[3]]
        self.total_hits += cost
        if remaining >= 0:
            self.allow_count += 1
            self.within_limit += cost
        else:
            excess = min(cost, -remaining) if window.counts_rejections else cost
            self.over_limit += excess
            if rule.shadow:
                self.shadow_mode += excess
            decision = "deny" if is_rejected and not rule.shadow else "would_deny"
            self.other_decisions[decision, "over_limit", window.name] += 1
        if (used := window.burst - remaining) > (threshold := window.burst * self.near_limit_ratio):
            self.near_limit += max(0, min(used, window.burst) - max(used - cost, int(threshold)))

    def record_error(self, cost: int, reason: str) -> None:
        self.total_hits += max(cost, 0)
        self.other_decisions["error", reason, ""] += 1

    @property
    def statsd_name(self) -> str:
        """The label without the characters that StatsD reserves. Upstream derives its Prometheus labels from it."""
        return _IPV4.sub(lambda address: address[0].replace(".", "_"), re.sub("[:|]", "_", self.label))

    def collect_samples(self) -> Iterator[Sample]:
        labels = dict(zip(("domain", "key1", "key2"), self.statsd_name.split("."), strict=False))
        for name in RULE_COUNTERS:
            yield f"ratelimit_service_rate_limit_{name}", labels, getattr(self, name)
        decisions = {("allow", "within_limit", ""): self.allow_count, **self.other_decisions}
        for (decision, reason, window), count in decisions.items():
            labels = {"rule": self.label, "decision": decision, "reason": reason, "window": window, "store": self.store}
            yield "ratelab_decisions_total", labels, count


class RuleMetricsRegistry:
    def __init__(self, near_limit_ratio: float) -> None:
        self._near_limit_ratio = near_limit_ratio
        self._metrics: dict[tuple[str, str], RuleMetrics] = {}

    def get_metrics(self, label: str, store: str, overflow_label: str = "(other)") -> RuleMetrics:
        """Beyond MAX_LABEL_SETS, new labels count under `overflow_label`, so clients cannot exhaust memory."""
        if len(self._metrics) >= MAX_LABEL_SETS and (label, store) not in self._metrics:
            label = overflow_label
        if (metrics := self._metrics.get((label, store))) is None:
            metrics = self._metrics[label, store] = RuleMetrics(label, store, self._near_limit_ratio)
        return metrics

    def list_metrics(self) -> list[RuleMetrics]:
        """A copy, because a scrape runs in another thread."""
        return list(self._metrics.values())

    def collect_samples(self) -> Iterator[Sample]:
        for metrics in self.list_metrics():
            yield from metrics.collect_samples()


def build_detailed_label(rule: Rule, entries: Entries) -> str:
    """The rule's label, with the request's values at the levels that `detailed_metric` or `value_to_metric` select."""
    path = [entries[depth] if depth in rule.metric_levels else entry for depth, entry in enumerate(rule.path)]
    return shorten_key(Rule(rule.domain, tuple(path), ()).label)

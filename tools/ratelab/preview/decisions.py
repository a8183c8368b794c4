"""Decides recorded requests as Envoy and the limiter do, a chunk at a time."""

from collections.abc import Iterable

import polars as pl

from ratelab.preview.counters import CounterStore, find_busy_counters, tabulate_windows
from ratelab.preview.matching import Policy, RuleMatcher
from ratelab.rules import Rule

OUTCOME = pl.Enum(["allowed", "queued", "limited in shadow", "limited"])


class Decider:
    """Requests have a `time` in Unix microseconds, and may have a `store` that separates counters."""

    def __init__(self, policy: Policy, chunks: Iterable[pl.DataFrame], rules: tuple[Rule, ...] | None = None) -> None:
        """`chunks` are the requests that will be decided. `rules` replace the limits of the matcher's, one for one."""
        self.matcher, self._modes = RuleMatcher(policy), policy.modes
        self.rules = rules or self.matcher.rules
        self._labels = pl.Series([rule.label for rule in self.rules], dtype=pl.String)
        windows = tabulate_windows(self.rules)
        is_total = pl.col("counts_rejections") & (not self._modes.stop_when_over)
        self.fixed_windows = windows.filter(is_total).select("rule", "length", "limit")
        busy = find_busy_counters(map(self.matcher.match_requests, chunks), windows.filter(~is_total))
        positions = sorted({shape.filter for shape in policy.shapes}) or [0]
        self._stores = {
            position: CounterStore(self.rules, self._modes, self.fixed_windows, busy) for position in positions
        }

    def decide_descriptors(self, requests: pl.DataFrame) -> pl.DataFrame:
        """The rows of `CounterStore.consume_costs`. A request that one filter rejects does not reach the next."""
        matches, results = self.matcher.match_requests(requests), list[pl.DataFrame]()
        for position, store in self._stores.items():
            if results:
                matches = matches.join(
                    self._find_causes(results[-1]).filter(outcome="limited"), "row", "anti", maintain_order="left"
                )
            results.append(store.consume_costs(matches.filter(filter=position)))
        return pl.concat(results).sort("row", maintain_order=True) if len(results) > 1 else results[0]

    def decide_requests(self, descriptors: pl.DataFrame, request_count: int) -> pl.DataFrame:
        """The `outcome` of each request, and the label of the `rule` that caused it."""
        causes = self._find_causes(descriptors)
        if len(self._stores) > 1:
            causes = causes.sort("outcome").unique("row", keep="last")
        rows = pl.select(row=pl.int_range(request_count, dtype=pl.UInt32)).join(
            causes, "row", "left", maintain_order="left"
        )
        return rows.select(pl.col("outcome").fill_null("allowed"), "rule")

    def _find_causes(self, descriptors: pl.DataFrame) -> pl.DataFrame:
        """The `row`, `outcome` and `rule` of each call to the limiter in which a limit had an effect."""
        modes, rule, find_rules = self._modes, pl.col("rule"), self.matcher.find_rules
        is_shadow = rule.is_in(find_rules(lambda rule: rule.shadow)) | ~pl.col("is_enforced")
        is_quota = rule.is_in(find_rules(lambda rule: rule.windows and (rule.quota or modes.quota)))
        is_quota = is_quota.fill_null(modes.quota)  # Under QUOTA_MODE, no match is a quota that is not exceeded.
        rejects = pl.col("is_exceeded") & ~is_shadow
        affected_rows = descriptors["row"].filter(descriptors["is_exceeded"] | descriptors["is_queued"])
        flags = descriptors.filter(pl.col("row").is_in(affected_rows.implode()), ~pl.col("is_deferred")).select(
            "row",
            "filter",
            enforced=pl.when(rejects).then(rule),
            shadow=pl.when("is_exceeded", is_shadow).then(rule),
            queue=pl.when("is_queued", ~is_shadow, not modes.shadow).then(rule),
            over_limit=rejects & ~is_quota,
            over_quota=rejects & is_quota,
            within_quota=is_quota & ~rejects,
        )
        calls = flags.group_by("row", "filter").agg(
            pl.col("enforced", "shadow", "queue").first(ignore_nulls=True),
            pl.col("over_limit", "over_quota", "within_quota").any(),
        )
        is_over = pl.col("over_limit") | (pl.col("over_quota") & ~pl.col("within_quota"))
        outcomes = {
            "enforced": "limited in shadow" if modes.shadow else "limited",
            "shadow": "limited in shadow",
            "queue": "queued",
        }
        cases = (pl.when(pl.col(name).is_not_null()).then(pl.lit(value, OUTCOME)) for name, value in outcomes.items())
        return calls.with_columns(enforced=pl.when(is_over).then("enforced")).select(
            "row", outcome=pl.coalesce(cases), rule=pl.lit(self._labels).gather(pl.coalesce(*outcomes))
        )

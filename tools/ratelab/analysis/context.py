"""The analyses that several checks share, each computed once."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from ratelab.analysis.coverage import assess_coverage
from ratelab.analysis.drift import find_drifts
from ratelab.analysis.quota import QuotaReplay
from ratelab.analysis.redis_reconciliation import RedisReconciliation
from ratelab.analysis.rejections import RejectionAnalysis
from ratelab.analysis.run_data import RunData
from ratelab.analysis.violations import find_violations
from ratelab.storage.result import LimitCoverage


class AnalysisContext:
    def __init__(self, run: RunData) -> None:
        self.run = run
        with ThreadPoolExecutor(1) as pool:  # Rejections take as long as the rest together, and numpy releases the GIL.
            rejections = pool.submit(RejectionAnalysis, run)
            self.redis = RedisReconciliation(run)
            self.violations = find_violations(run)
            self.drifts = find_drifts(run)
            self.quota = QuotaReplay(run, {violation.spec for violation in self.violations})
            self.rejections = rejections.result()

    @cached_property
    def coverage(self) -> list[LimitCoverage]:
        # On an external deployment, other clients may have exhausted the quota.
        false_rejections = self.rejections.unexplained_rows[: 0 if self.run.is_external else None]
        specs = (spec for spec, _ in self.rejections.find_matched_specs(false_rejections))
        failures = dict.fromkeys(specs, "a request that matched it was rejected while quota remained")
        failures |= {violation.spec: violation.detail for violation in reversed(self.violations)}
        failures |= {drift.spec: drift.detail for drift in self.drifts}
        return assess_coverage(self.run, self.rejections, failures)

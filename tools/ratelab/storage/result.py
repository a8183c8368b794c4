"""The schema of `result.json`. Times are seconds from the start of the load, unless stated otherwise."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field, SkipValidation

from ratelab.storage.run_directory import ServiceRecord, StepResult

Verdict = Literal["pass", "inconclusive", "fail"]
CheckVerdict = Verdict | Literal["skipped"]
Scope = Literal["shared", "per_proxy"]
"""A global limit, or a local limit."""
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


def get_worst_verdict(verdicts: Iterable[str]) -> Verdict:
    distinct = set(verdicts)
    return "fail" if "fail" in distinct else "inconclusive" if "inconclusive" in distinct else "pass"


class OutcomeCounts(BaseModel):
    planned: int = 0
    allowed: int = 0
    limited: int = 0
    failed_open: int = 0
    failed_closed: int = 0
    error: int = 0
    dropped: int = 0
    admitted_beyond_quota: int = 0
    """Those of `allowed` and `failed_open` that a working limiter would have rejected."""

    @classmethod
    def from_sum(cls, parts: Iterable["OutcomeCounts"]) -> Self:
        return cls(**sum((Counter(part.model_dump()) for part in parts), Counter[str]()))


class Check(BaseModel):
    name: str
    description: str = ""
    """What holds when the check passes."""
    verdict: CheckVerdict
    detail: str
    expected: Verdict | None = None
    """From `expect.checks`. The `expect` check then decides in place of this one."""
    rows: SkipValidation[Sequence[int]] = Field(default=(), exclude=True)
    """The rows of the history that `detail` refers to. They are stored in `violations.csv`."""


class Expectation(BaseModel):
    name: str
    expected: str
    observed: str
    met: bool


class Latency(BaseModel):
    p50: float
    p90: float
    p99: float
    max: float


class Cost(BaseModel):
    """What is attributed to a fault or an incident. No request is attributed to two faults."""

    began: float
    ended: float | None = None
    """When service was back to normal. None if the load ended first."""
    failed_open: int
    over_quota: int
    """Those of `failed_open` that a working limiter would have rejected."""
    admitted_beyond_quota: int = 0
    """`over_quota`, plus the requests allowed beyond quota by a fallback or after the fault."""
    failed_closed: int
    errors: int
    api_errors: int = 0
    """Admitted requests that got Envoy's error response because the API was unavailable."""
    latency: Latency | None
    unenforced_seconds: float
    """From the first request without a decision to the last."""
    granted_again: int
    """A lower bound on the quota that was granted twice because counters were lost."""
    counted_late: int | None
    """A lower bound on the requests without a decision that Redis still counted. None if Redis cannot show it."""


class FaultCost(Cost):
    action: str
    """A fault type, or `outage` for one that was inferred from the responses of an external deployment."""
    target: str
    index: int | None = None
    """In the scenario's `faults`. `flap` has a cost for each kill, and a rolling restart one for each replica."""
    repaired: float | None
    failover: float | None = None
    """When a replica was promoted."""
    recovery_seconds: float | None
    """From the failover or repair to normal service. None if the load ended first, or another fault was active."""


class AlertOutcome(BaseModel):
    """What a rule of docs/alerts.yml would have done between the start of an incident and that of the next."""

    name: str
    pending_at: int | None
    """When its expression first held."""
    fires_at: int | None
    fires_after: int | None
    """How long after its start the alert would fire if the incident went on at the same rates."""


class Incident(Cost):
    """One fault, or several that overlap in time."""

    faults: list[int]
    """Indexes into `Result.faults`."""
    alerts: list[AlertOutcome] = []


class RuleActivation(BaseModel):
    began: float
    ended: float
    error: str | None


class Limit(BaseModel):
    """A limit that the traffic matched."""

    name: str
    scope: Scope
    quota: str
    """As in `3 per hour`."""
    algorithm: str
    rate: float
    """The long-term rate of one counter, per second."""
    burst: int
    """What one unused counter admits at once."""
    window: float
    cost: int | None = 1
    """The cost of each request. None if it varies."""
    counters: int
    """The number of distinct counters in all regions, or of buckets in all proxies."""
    class_counters: dict[str, int] = {}
    """The same, for the requests of each class."""
    shadow: bool
    classes: list[str]
    partial: bool = False
    """Only some clients of `classes` match it, so the counts of those classes do not describe it."""
    since: float | None = None
    """Set if an activation introduced it."""
    until: float | None = None
    """Set if an activation replaced it."""


class LimitCoverage(BaseModel):
    """`pass` is verified, `inconclusive` was asked for but not exercised, and `skipped` was not asked for."""

    name: str
    scope: Scope
    quota: str
    verdict: CheckVerdict
    detail: str


class QuotaExcess(BaseModel):
    traffic_class: str
    rule: str
    requests: int


class ServerLoad(BaseModel):
    name: str
    store: str
    """Its shard, `per-second`, or empty."""
    commands: int
    cpu_seconds: float
    peak_key_count: int
    peak_memory: int
    evictions: int


class HotKey(BaseModel):
    key: str
    """Without the suffix of its window."""
    quota: str
    requests: int
    store: str
    """Empty if it had more than one shard during the run."""


class RedisUsage(BaseModel):
    peak_memory: int
    """Of the fullest server."""
    evictions: int
    servers: list[ServerLoad] = []
    hot_keys: list[HotKey] = []


class Result(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict
    scenario: str
    description: str
    engine: str
    """`bundled`, `upstream`, or `external` for a deployment that ratelab did not build."""
    needs_bundled: bool = False
    """The scenario uses a feature that envoyproxy/ratelimit lacks."""
    command: str
    started: float | None = None
    """Unix time."""
    seconds: float = 0
    totals: OutcomeCounts = OutcomeCounts()
    classes: dict[str, OutcomeCounts] = {}
    proxies: dict[str, dict[str, OutcomeCounts]] = {}
    """By proxy, then by class."""
    reasons: dict[str, int] = {}
    beyond_quota: list[QuotaExcess] = []
    """`totals.admitted_beyond_quota`, by class and rule."""
    beyond_quota_bounds: tuple[int, int] = (0, 0)
    """Bounds on that total for any timing of the decisions that the history allows."""
    limits: list[Limit] = []
    coverage: list[LimitCoverage] = []
    """Every limit of the scenario, whether or not the traffic matched it."""
    checks: list[Check] = []
    expectations: list[Expectation] = []
    faults: list[FaultCost] = []
    incidents: list[Incident] = []
    activation: RuleActivation | None = None
    findings: list[str] = []
    figures: dict[str, int] = {}
    latency: dict[str, Latency] = {}
    """From the planned time to the response: by outcome, and `admitted` for allowed and failed open together."""
    lag: Latency | None = None
    """From the planned time to the send."""
    api_arrivals: list[tuple[float, int]] = []
    """The number of requests that reached the API in each 100 ms."""
    redis: RedisUsage | None = None
    steps: list[StepResult] = []
    services: list[ServiceRecord] = []
    versions: dict[str, str] = {}
    config_changes: list[str] = []
    """How the lab rewrote the user's Envoy config."""
    failures: dict[str, str] = {}
    """The error for each variant or host that could not be run."""
    parts: dict[str, "Result"] = {}
    """Variants or hosts, each in the subdirectory of its name. The verdict is the worst, and the totals are sums."""

"""The `expect` section: thresholds on a run's result."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from ratelab.scenario.units import AnyCase, Duration, Section

CheckName = Literal[
    "shared_limit",
    "no_false_refusal",
    "one_counter",
    "per_proxy_limit",
    "no_silent_fail_open",
    "failure_posture",
    "limit_exercised",
    "books_balance",
    "load_delivered",
    "events_applied",
    "deployed_limit",
]
Figure = Literal[
    "limiter_calls",
    "limiter_errors",
    "limiter_retries",
    "counted_twice",
    "api_peak_rate",
    "would_refuse",
    "admitted_early",
    "decided_by_fallback",
    "granted_again",
]


class Range(Section):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("the range is empty; expected min, max or both")
        if self.min is not None and not self.contains(self.min):
            raise ValueError(f"min is above max ({self.min} > {self.max}). Swap them")
        return self

    def contains(self, value: float) -> bool:
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    def format_value(self, value: float) -> str:
        return f"{value:,.0f}"

    def __str__(self) -> str:
        lower, upper = (None if bound is None else self.format_value(bound) for bound in (self.min, self.max))
        if lower and upper:
            return lower if lower == upper else f"{lower} to {upper}"
        return f"at least {lower}" if lower else f"at most {upper}"


class DurationRange(Range):
    min: Duration | None = None
    max: Duration | None = None

    def format_value(self, value: float) -> str:
        return f"{value * 1000:,.1f} ms".replace(".0 ", " ")


def _expand_scalar(*bounds: str, input_type: Any) -> BeforeValidator:
    """A scalar is shorthand for a range with that value at each of `bounds`."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict) else dict.fromkeys(bounds, value),
        json_schema_input_type=input_type,
    )


ExpectedCount = Annotated[Range, _expand_scalar("min", "max", input_type=Range | int)]
ExpectedTime = Annotated[DurationRange, _expand_scalar("max", input_type=DurationRange | str)]


class Outcomes(Section):
    allowed: ExpectedCount | None = None
    """Requests that were admitted within their limits."""
    limited: ExpectedCount | None = None
    """Requests that were rate limited."""
    failed_open: ExpectedCount | None = None
    """Requests that were admitted without a decision."""
    failed_closed: ExpectedCount | None = None
    """Requests that were rejected without a decision."""
    error: ExpectedCount | None = None
    """Requests without a usable response."""
    dropped: ExpectedCount | None = None
    """Requests that were not sent or not recorded."""
    admitted_beyond_quota: ExpectedCount | None = None
    """Admitted requests that a working limiter would have rejected, whatever the cause."""


class Expect(Outcomes):
    classes: dict[str, Outcomes] = {}
    """The keys above, for one traffic class: `{free: {allowed: 3}}`."""
    reasons: dict[str, ExpectedCount] = {}
    """Requests by reason: `{local: 6}`. `"global: burst"` counts rejections by the window or rule named `burst`."""
    figures: dict[Figure, ExpectedCount] = {}
    """Metrics of the run, by name."""
    recovery: ExpectedTime | None = None
    """The time from each repair during the load until the limits are enforced again."""
    p50: ExpectedTime | None = None
    """The median latency of admitted requests."""
    p99: ExpectedTime | None = None
    """The 99th percentile of that latency."""
    checks: dict[CheckName, Annotated[Literal["pass", "fail", "inconclusive"], AnyCase]] = {}
    """An intended defect: with `{shared_limit: fail}`, the run passes only if that check fails."""

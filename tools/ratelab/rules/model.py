"""The rule model, and the Redis key of a counter."""

import calendar
import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from ratelab.rules.duration import format_exact_duration

# The registry of algorithms. Each name is a module of `ratelab.algorithms`.
Algorithm: TypeAlias = Literal["fixed_window", "sliding_log", "sliding_window", "token_bucket", "leaky_bucket"]
Entries: TypeAlias = Sequence[tuple[str, str]]  # one descriptor of a request, as (key, value) pairs
LimitOverride: TypeAlias = tuple[str, int]  # a key of UNITS, and requests_per_unit

DAY = 86400
UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "week": 7 * DAY, "month": 30 * DAY, "year": 365 * DAY}
UNITS_BY_NUMBER = dict(enumerate(("second", "minute", "hour", "day", "month", "year", "week"), 1))  # Envoy's enum
MAX_KEY_LENGTH = 256
MAX_COUNT = 2**32 - 1


@dataclass(frozen=True)
class Window:
    name: str  # empty unless the window is one of a rule's `windows`
    algorithm: Algorithm
    seconds: float
    limit: int
    burst: int  # a token bucket's capacity; otherwise the limit
    max_delay: float = 0  # the longest queueing delay of a leaky bucket, in seconds
    unit: str = ""  # empty when the length is set by `window`
    is_calendar_month: bool = False  # USE_CALENDAR_MONTH_RATE_LIMIT; `seconds` is then only the nominal length

    def get_bounds(self, now: int) -> tuple[int, int]:
        """The start and end of the fixed window that contains `now`, all in microseconds since the epoch."""
        if not self.is_calendar_month:
            return (start := now - now % self.micros), start + self.micros
        year, month, *_ = time.gmtime(now // 10**6)
        start = calendar.timegm((year, month, 1, 0, 0, 0)) * 10**6
        return start, start + calendar.monthrange(year, month)[1] * DAY * 10**6

    @cached_property
    def micros(self) -> int:
        return round(self.seconds * 1e6)

    @cached_property
    def max_delay_micros(self) -> int:
        return round(self.max_delay * 1e6)

    @cached_property
    def counts_rejections(self) -> bool:
        return self.algorithm == "fixed_window" and not self.name

    @cached_property
    def is_upstream_compatible(self) -> bool:
        """Whether this is envoyproxy/ratelimit's fixed window, with the same Redis key."""
        return self.counts_rejections and bool(self.unit)

    @cached_property
    def tag(self) -> str:
        """The key suffix that distinguishes windows by algorithm, length and name."""
        return ":".join(filter(None, (self.algorithm, format_exact_duration(self.seconds), self.name)))

    def __str__(self) -> str:
        text = f"{self.limit} per {self.unit or format_exact_duration(self.seconds)}"
        if self.algorithm != "fixed_window":
            text += f" ({self.algorithm})"
        return f"{self.name}: {text}" if self.name else text


@dataclass(frozen=True, eq=False)
class Rule:
    domain: str
    path: tuple[tuple[str, str], ...]  # (key, value pattern) from the root; an empty pattern matches any value
    windows: tuple[Window, ...]  # empty when unlimited
    name: str = ""
    replaces: tuple[str, ...] = ()
    shadow: bool = False
    quota: bool = False
    metadata: Mapping[str, object] = field(default_factory=dict)
    metric_levels: tuple[int, ...] = ()  # the levels whose request value goes into metric labels
    where: str = field(default="", repr=False)
    extensions: tuple[str, ...] = field(default=(), repr=False)  # the keys that only the bundled engine supports

    @cached_property
    def label(self) -> str:
        """The dotted path, as in /rlconfig: `edge.plan_free`."""
        return ".".join([self.domain, *(join_entry(key, value) for key, value in self.path)])

    @cached_property
    def is_upstream_compatible(self) -> bool:
        return bool(self.windows) and self.windows[0].is_upstream_compatible

    @cached_property
    def counts_rejections(self) -> bool:
        return bool(self.windows) and self.windows[0].counts_rejections

    @property
    def is_per_second(self) -> bool:
        """Whether its counters are in the second Redis, if REDIS_PERSECOND is set."""
        return all(window.seconds == 1 for window in self.windows)

    @property
    def listing(self) -> str:
        """The rule's line in /rlconfig."""
        limits = "; ".join(map(_format_window, self.windows)) or "unit=UNKNOWN requests_per_unit=0"
        return f"{self.label}: {limits}, shadow_mode: {str(self.shadow).lower()}, quota_mode: {str(self.quota).lower()}"


class Match(NamedTuple):
    rule: Rule
    key_stem: str  # the counter's Redis key without prefix and window: `edge_plan_free_`


def join_entry(key: str, value: str) -> str:
    return f"{key}_{value}" if value else key


def shorten_key(key: str) -> str:
    """Bound the size of a client-controlled key. Distinct keys stay distinct."""
    if len(key) <= MAX_KEY_LENGTH:
        return key
    return f"{key[: MAX_KEY_LENGTH - 32]}#{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:32]}"


def apply_replaces(matches: Sequence[Match | None]) -> list[Match | None]:
    """Return the matches of one request, with None for each limit that another matched rule replaces."""
    replaced = {name for match in matches if match for name in match.rule.replaces}
    return [None if match and match.rule.windows and match.rule.name in replaced else match for match in matches]


def build_redis_key(prefix: str, stem: str, window: Window, timestamp: float) -> str:
    """`timestamp` is in seconds since the epoch. Only a fixed window's key depends on it."""
    if window.name:
        # One script updates all windows of a rule, so a hash tag puts them in one cluster slot. Redis uses a key's
        # first pair of braces, which must not be a client's.
        stem = f"{stem.replace('{', '(')}{{{hashlib.blake2s(stem.encode(), digest_size=6).hexdigest()}}}"
    if window.algorithm != "fixed_window":
        return f"{prefix}{stem}{window.tag}"
    start = window.get_bounds(round(timestamp * 1e6))[0]
    suffix = start // 10**6 if window.is_upstream_compatible else f"{window.tag}:{start // 1000}"
    return f"{prefix}{stem}{suffix}"


def _format_window(window: Window) -> str:
    parts = [f"{window.name}:"] if window.name else []
    parts.append(f"unit={window.unit.upper()}" if window.unit else f"window={format_exact_duration(window.seconds)}")
    parts.append(f"requests_per_unit={window.limit}")
    if window.algorithm != "fixed_window":
        parts.append(f"algorithm={window.algorithm}")
    if window.algorithm == "token_bucket":
        parts.append(f"burst={window.burst}")
    if window.algorithm == "leaky_bucket":
        parts.append(f"max_delay={format_exact_duration(window.max_delay)}")
    return " ".join(parts)

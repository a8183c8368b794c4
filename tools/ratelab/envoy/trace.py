"""What Envoy did with one request, and the counters and buckets that follow from it."""

from collections.abc import Callable
from typing import NamedTuple, Self

from ratelab.rules import Match, RuleSet, Window, apply_replaces

Entry = tuple[str, str]


class Descriptor(NamedTuple):
    domain: str
    entries: tuple[Entry, ...]
    cost: int = 1
    override: tuple[str, int] | None = None
    """The unit and the limit that replace the rule's."""
    filter: int = 0
    """The position of its filter among the rate limit filters of the chain."""
    enabled: float = 1
    enforced: float = 1
    """The shares of requests for which that filter is enabled, and enforced."""
    is_deferred: bool = False
    """Whether it is sent after the response, by `apply_on_stream_done`."""
    has_headers: bool = True
    """False if the config sets `x_ratelimit_option: OFF` for it."""

    def __str__(self) -> str:
        return f"({', '.join(f'{key}={value}' for key, value in self.entries)})"


class LocalLimit(NamedTuple):
    """A token bucket of the config: a filter's default bucket, or that of one of its descriptors."""

    name: str
    where: str
    max_tokens: int
    tokens_per_fill: int
    fill_interval: float
    filter: int
    enabled: float
    enforced: float
    is_per_connection: bool
    max_buckets: int
    """`max_dynamic_descriptors`."""

    @property
    def window(self) -> Window:
        """Envoy refills continuously, not once per interval."""
        return Window("", "token_bucket", self.fill_interval, self.tokens_per_fill, self.max_tokens)


class Bucket(NamedTuple):
    """One local bucket in each proxy."""

    limit: int
    """An index into the capture's `local_limits`."""
    entries: tuple[Entry, ...] = ()
    cost: int = 1


class CapturedRequest(NamedTuple):
    route: str | None
    """The label of its route."""
    descriptors: tuple[Descriptor, ...] = ()
    buckets: tuple[Bucket, ...] = ()
    missing: tuple[str, ...] = ()
    """Why `rate_limits` items of the route produced no descriptor."""
    rejection: str = ""
    """Envoy's status and reason, if it responded itself for another cause than a limit or a direct response."""
    where: str = ""
    """The location of the route."""

    def map_values(self, convert: Callable[[str, str], str]) -> Self:
        """A copy in which each entry has the value that `convert` returns for its key and value."""

        def map_entries(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
            return tuple([(key, convert(key, value)) for key, value in entries])

        descriptors = [Descriptor(item[0], map_entries(item[1]), *item[2:]) for item in self.descriptors]
        buckets = [Bucket(limit, map_entries(entries), cost) for limit, entries, cost in self.buckets]
        return type(self)(self.route, tuple(descriptors), tuple(buckets), *self[3:])


class Trace(NamedTuple):
    request: CapturedRequest
    matches: list[Match | None]
    """For each descriptor. None if no rule matches, or if another rule of the same call replaces the match."""

    @property
    def descriptors(self) -> tuple[Descriptor, ...]:
        return self.request.descriptors

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        return self.request.buckets

    @property
    def increments(self) -> list[tuple[Match, int]]:
        """The counters that the request increments, each with its cost."""
        pairs = zip(self.matches, self.request.descriptors, strict=True)
        return [(match, descriptor.cost) for match, descriptor in pairs if match and match.rule.windows]


def match_request(request: CapturedRequest, rules: RuleSet) -> Trace:
    descriptors = request.descriptors
    matches = [rules.match(descriptor.domain, descriptor.entries, descriptor.override) for descriptor in descriptors]
    if len(matches) > 1 and any(match and match.rule.replaces for match in matches):
        calls = [(descriptor.filter, descriptor.is_deferred) for descriptor in descriptors]
        for call in set(calls):
            remaining = apply_replaces(
                [match if other == call else None for match, other in zip(matches, calls, strict=True)]
            )
            matches = [new if other == call else old for new, old, other in zip(remaining, matches, calls, strict=True)]
    return Trace(request, matches)

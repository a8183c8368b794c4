"""The request schedule. It is deterministic for a seed, so the controller can reconstruct a dead worker's share."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, compress, count, cycle, islice, repeat, tee
from operator import itemgetter, truediv
from random import Random

ScheduledRequest = tuple[int, float, int, int, int]
"""(number, offset in seconds from the start, listener index, class index, client index)"""
MAX_PERIOD = 10_000


@dataclass(frozen=True)
class Schedule:
    total: int
    rate: float | None
    """The initial rate, or None for sequential requests."""
    acceleration: float
    """The change of the rate per second."""
    poisson: bool
    burst: int
    seed: int
    spread: list[float]
    """A weight for each listener. The lists below have an entry for each class."""
    weights: list[float]
    clients: list[int]
    zipf: list[bool]
    recorded: Sequence[tuple[float, int, int]] = ()
    """To replay a log: each request's offset, class index and client index. `rate` is then the mean rate."""

    def iterate_requests(self, worker: int = 0, workers: int = 1) -> Iterator[ScheduledRequest]:
        """Yield one worker's requests. Workers alternate after each round of listeners, so each sends to all."""
        is_assigned = [assignee == worker for assignee in range(workers) for _ in self.spread]
        return compress(self._generate_requests(), cycle(is_assigned))

    def _generate_requests(self) -> Iterator[ScheduledRequest]:
        """Every worker skips the requests of all others, so the common cases use only iterators that run in C."""
        listeners = self._choose_indexes(self.spread, "listeners")
        if self.recorded:
            offsets, class_indexes, client_indexes = (map(itemgetter(index), self.recorded) for index in range(3))
            return zip(range(self.total), offsets, listeners, class_indexes, client_indexes, strict=False)
        # Each listener has its own sequence of classes, so that no class correlates with one listener.
        classes = [
            self._choose_indexes(self.weights, f"classes {index}", index, len(self.spread))
            for index in range(len(self.spread))
        ]
        clients = [
            (_sample_zipf_clients if zipf else _cycle_clients)(size, self._create_random(f"clients {index}"))
            for index, (size, zipf) in enumerate(zip(self.clients, self.zipf, strict=True))
        ]
        listeners, class_selectors = tee(listeners)
        chosen_classes, client_selectors = tee(map(next, map(classes.__getitem__, class_selectors)))
        chosen_clients = map(next, map(clients.__getitem__, client_selectors))
        return zip(range(self.total), self._generate_offsets(), listeners, chosen_classes, chosen_clients, strict=False)

    def _generate_offsets(self) -> Iterator[float]:
        if self.rate is None:
            return repeat(0.0)
        rate, acceleration = self.rate, self.acceleration
        # A position is the expected number of requests before an offset.
        positions: Iterator[float] = count(0, self.burst)
        if self.poisson:
            burst_count = math.ceil(self.total / self.burst)
            positions = _sample_sorted_points(burst_count, self.total, self._create_random("arrivals"))
        if acceleration:
            offsets: Iterator[float] = (
                2 * position / (rate + math.sqrt(max(0, rate**2 + 2 * acceleration * position)))
                for position in positions
            )
        else:
            offsets = map(truediv, positions, repeat(rate))
        return offsets if self.burst == 1 else chain.from_iterable(map(repeat, offsets, repeat(self.burst)))

    def _choose_indexes(self, weights: list[float], purpose: str, stream: int = 0, streams: int = 1) -> Iterator[int]:
        if self.poisson:
            return _sample_indexes(weights, self._create_random(purpose))
        return _interleave_indexes(weights, stream, streams)

    def _create_random(self, purpose: str) -> Random:
        return Random(f"{self.seed} {purpose}")


def _interleave_indexes(weights: list[float], stream: int, stream_count: int) -> Iterator[int]:
    """Weighted round-robin. The streams start out of phase, so that their union is evenly spaced too."""
    phase = (stream + 0.5) / stream_count
    deadlines = [
        zip(count(phase / weight, 1 / weight), repeat((index - stream) % len(weights)), repeat(index))
        for index, weight in enumerate(weights)
        if weight
    ]
    indexes = map(itemgetter(2), heapq.merge(*deadlines))
    is_periodic = all(weight == int(weight) for weight in weights) and sum(weights) <= MAX_PERIOD
    return cycle(islice(indexes, int(sum(weights)))) if is_periodic else indexes


def _sample_indexes(weights: list[float], random: Random) -> Iterator[int]:
    cumulative = list(accumulate(weights))
    return chain.from_iterable(random.choices(range(len(weights)), cum_weights=cumulative, k=64) for _ in count())


def _sample_sorted_points(point_count: int, length: float, random: Random) -> Iterator[float]:
    """Uniform points in ascending order: a Poisson process conditioned on its count."""
    span = length
    for remaining in range(point_count, 0, -1):
        span *= random.random() ** (1 / remaining)
        yield length - span


def _cycle_clients(clients: int, random: Random) -> Iterator[int]:
    """Each client once per round. Later rounds start at random, so that no client correlates with one listener."""
    if clients == 1:
        return repeat(0)
    first_clients = chain([0], (int(random.random() * clients) for _ in count()))
    return chain.from_iterable(chain(range(first, clients), range(first)) for first in first_clients)


def _sample_zipf_clients(clients: int, random: Random) -> Iterator[int]:
    """Sample rank k with probability proportional to 1/k, by rejection from the continuous distribution."""
    while True:
        rank = int((clients + 1) ** random.random())
        if random.random() * rank * math.log2(1 + 1 / rank) <= 1 and rank <= clients:
            yield rank - 1

"""Maps each request of a run to the counters that it increments. Each distinct client is traced once."""

from array import array
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ratelab.envoy.capture import Capture
from ratelab.envoy.seeds import list_seeds
from ratelab.envoy.trace import CapturedRequest, Descriptor, Trace, match_request
from ratelab.outcomes import Reason
from ratelab.rules import Match, Rule, Window
from ratelab.scenario.model import Scenario
from ratelab.storage.arrays import IntArray
from ratelab.storage.run_directory import Event

Role = Literal["enforcing", "shadow", "quota", "pool", "local", "transition"]
"""A request is rejected when all its `quota` counters are full; a `pool` bounds what those admit together.
A `transition` counter may have been incremented while the rules were being replaced."""

MAX_COST = 2**31 - 1
DEFERRED_DELAY = 1_000_000
"""Microseconds after a response by which its `apply_on_stream_done` call has been counted."""

# A variant distinguishes requests of one client. Its low bits are the rate limit filters that did not run.
SEEDED = 1 << 15
"""The first admitted request for a seeded counter carries the seed's cost."""
CONNECTION_SHIFT = 16


class Phase(IntEnum):
    """Which rules were in force. In `TRANSITION`, either set may have been."""

    INITIAL = 0
    TRANSITION = 1
    ACTIVATED = 2


@dataclass(eq=False)
class CounterSpec:
    """One window of a rule, or one local bucket, with the counters of it that the traffic incremented."""

    name: str
    window: Window
    role: Role
    phase: Phase
    rule: Rule | None = None
    delay: int = 0
    """`DEFERRED_DELAY` if requests are charged after their response."""
    is_partial: bool = False
    """It applies to some requests only, and which is unknown, so it may admit any number."""
    decision_cost: int = 0
    """With a `delay`, the highest cost that is charged before the response."""
    precedes_local_limit: bool = False
    """It also counts the requests that a local limit rejects."""
    counters: dict[str, int] = field(default_factory=dict)
    """The index of each counter, by its Redis key stem or its bucket name."""
    _entries: "array[int]" = field(default_factory=lambda: array("q"))

    def add_entry(self, client: int, key: str, cost: int, is_only_limit: bool) -> None:
        counter = self.counters.setdefault(key, len(self.counters))
        self._entries.extend((client, counter, min(cost, MAX_COST), is_only_limit))

    @cached_property
    def entries(self) -> IntArray:
        """Rows of client, counter, cost, and whether the client matches no other limit of this scope."""
        return np.frombuffer(self._entries, np.int64).reshape(-1, 4)


class ClientProperties(NamedTuple):
    """What classifies the responses to a client. Each mask has a bit for each rate limit filter."""

    unmarked_reason: Reason
    """The reason if it is admitted without limit headers."""
    has_buckets: bool
    is_rejected_later: bool
    required_filters: int
    """The filters that decide each request, unless the limiter fails."""
    optional_filters: int
    """The local filters, and the global ones that are enabled for a fraction of the requests."""


class ClientIndex:
    """Numbers the distinct (class, client, phase, variant) tuples of a run."""

    def __init__(
        self, scenario: Scenario, capture: Capture, activation: Event | None = None, is_external: bool = False
    ) -> None:
        self.scenario, self.capture, self.activation, self.is_external = scenario, capture, activation, is_external
        self.specs: dict[object, CounterSpec] = {}
        self.class_indexes = array("H")
        self.client_counts = Counter[tuple[int, Phase]]()
        """By class and phase."""
        self.examples: dict[tuple[int, Reason], Trace] = {}
        """One trace for each class and unmarked reason."""
        self._names, self._classes = list(scenario.traffic.mix), list(scenario.traffic.mix.values())
        self._rulesets = scenario.rulesets
        self._modes = scenario.lab.modes
        self._numbers, self._phases, self._variants = array("I"), array("B"), dict[int, int]()
        self._property_codes, self._properties = array("H"), dict[ClientProperties, int]()
        sizes = (
            value.clients if capture.has_distinct_clients(name) else 1 for name, value in scenario.traffic.mix.items()
        )
        self._class_sizes = np.fromiter(sizes, np.int64)
        self._class_offsets = np.cumsum([0, *self._class_sizes])
        self._clients = np.full((len(Phase) if activation else 1) * self._class_offsets[-1], -1, np.int32)
        self._variant_clients: dict[tuple[int, int], int] = {}

    @cached_property
    def has_one_call_per_request(self) -> bool:
        """Whether each request meets at most one global filter, which runs last and always decides."""
        return all(
            descriptor.enabled == descriptor.enforced == 1
            and not descriptor.is_deferred
            and descriptor.filter == request.descriptors[0].filter
            and not self._has_later_bucket(request, descriptor)
            for request in self.capture.iterate_requests()
            for descriptor in request.descriptors
        )

    def get_phases(self, sent: IntArray, answered: IntArray) -> IntArray:
        """`sent` and `answered` are Unix microseconds."""
        phases = np.full(len(sent), Phase.INITIAL, np.int64)
        if event := self.activation:
            phases[answered >= event.span.earliest * 1e6] = Phase.TRANSITION
            if event.rolled_back or not event.error:
                phases[sent > event.span.latest * 1e6] = Phase.INITIAL if event.error else Phase.ACTIVATED
        return phases

    def resolve_clients(
        self, class_indexes: IntArray, client_numbers: IntArray, phases: IntArray, variants: IntArray | None = None
    ) -> IntArray:
        """The client of each request. Clients that are new are traced."""
        offsets = self._class_offsets
        slots = phases * offsets[-1] + offsets[class_indexes]
        slots += np.minimum(client_numbers, self._class_sizes[class_indexes] - 1)
        rows = np.flatnonzero([] if variants is None else variants)
        plain_slots = np.delete(slots, rows) if len(rows) else slots
        new_slots = np.flatnonzero(np.bincount(plain_slots[self._clients[plain_slots] < 0]))
        self._clients[new_slots] = self._add_clients(new_slots, [0] * len(new_slots))
        clients = np.asarray(self._clients[slots])
        if variants is not None and len(rows):
            distinct, indexes = np.unique(np.column_stack([slots[rows], variants[rows]]), axis=0, return_inverse=True)
            keys = list(map(tuple, distinct.tolist()))
            new_keys = [key for key in keys if key not in self._variant_clients]
            added = self._add_clients(
                np.array([slot for slot, _ in new_keys], np.int64), [variant for _, variant in new_keys]
            )
            self._variant_clients.update(zip(new_keys, added, strict=True))
            clients[rows] = np.array([self._variant_clients[key] for key in keys])[indexes]
        return clients

    def get_property(self, name: str, clients: IntArray) -> IntArray:
        """A field of `ClientProperties`, for each of these clients."""
        values = [getattr(properties, name) for properties in self._properties]
        table = np.array(values, np.bool_ if ClientProperties.__annotations__[name] is bool else np.uint16)
        return table[np.frombuffer(self._property_codes, np.uint16)][clients]

    def is_seeded(self, client: int) -> bool:
        return bool(self._variants.get(client, 0) & SEEDED)

    def trace_client(self, client: int) -> Trace:
        """Under the initial rules during a transition."""
        class_index, variant = self.class_indexes[client], self._variants.get(client, 0)
        rules = self._rulesets[-1 if self._phases[client] == Phase.ACTIVATED else 0]
        request = self.capture.get_request(self._names[class_index], self._numbers[client])
        if not variant:
            return match_request(request, rules)
        request = self._remove_skipped_filters(request, variant)
        if variant & SEEDED:
            seeds = list_seeds(match_request(request, self._rulesets[0]), self._classes[class_index].seed)
            request = request._replace(descriptors=(*seeds.values(), *request.descriptors))
        return match_request(request, rules)

    def _remove_skipped_filters(self, request: CapturedRequest, mask: int) -> CapturedRequest:
        descriptors = tuple(
            item
            for item in request.descriptors
            if not mask >> item.filter & 1 or (item.is_deferred and item.enabled == 1)
        )
        buckets = tuple(
            bucket for bucket in request.buckets if not mask >> self.capture.local_limits[bucket.limit].filter & 1
        )
        causes = (
            f"its filter is enabled for {item.enabled:.0%} of requests"
            for item in request.descriptors
            if item.enabled < 1
        )
        return request._replace(descriptors=descriptors, buckets=buckets, missing=(*causes, *request.missing))

    def _add_clients(self, slots: IntArray, variants: list[int]) -> range:
        offsets, first, all_phases = self._class_offsets, len(self.class_indexes), list(Phase)
        phases, positions = np.divmod(slots, offsets[-1])
        class_indexes = np.searchsorted(offsets, positions, "right") - 1
        self.class_indexes.extend(class_indexes.tolist())
        self._numbers.extend((positions - offsets[class_indexes]).tolist())
        self._phases.extend(phases.tolist())
        self._variants.update((client, variant) for client, variant in enumerate(variants, first) if variant)
        clients = range(first, len(self.class_indexes))
        for client in clients:
            self._add_entries(client, all_phases[self._phases[client]])
        return clients

    def _add_entries(self, client: int, phase: Phase) -> None:
        class_index, trace = self.class_indexes[client], self.trace_client(client)
        increments = _merge_increments(trace)
        properties = self._get_properties(trace)
        if phase is Phase.TRANSITION:
            next_increments = _merge_increments(match_request(trace.request, self._rulesets[-1]))
            self._add_transition_entries(client, increments + next_increments)
            if increments and not next_increments:
                properties = properties._replace(unmarked_reason=Reason.NOT_COUNTED, required_filters=0)
        else:
            self._add_rule_entries(client, phase, trace, increments)
        for bucket in trace.buckets:
            limit, name = self.capture.local_limits[bucket.limit], self.capture.format_bucket(bucket)
            connection = self._variants.get(client, 0) >> CONNECTION_SHIFT if limit.is_per_connection else None
            is_partial = limit.enforced < 1 or (limit.enabled < 1 and self.is_external) or connection == 0
            if (key := (bucket.limit, is_partial)) not in self.specs:
                self.specs[key] = CounterSpec(limit.name, limit.window, "local", Phase.INITIAL, is_partial=is_partial)
            name += f" on connection {connection}" if connection else ""
            self.specs[key].add_entry(client, name, bucket.cost, len(trace.buckets) == 1)
        self.client_counts[class_index, phase] += 1
        self._property_codes.append(self._properties.setdefault(properties, len(self._properties)))
        self.examples.setdefault((class_index, properties.unmarked_reason), trace)

    def _get_properties(self, trace: Trace) -> ClientProperties:
        request, required, optional, has_headers = trace.request, 0, 0, False
        for match, descriptor in zip(trace.matches, request.descriptors, strict=True):
            if match and match.rule.windows and not descriptor.is_deferred:
                has_headers |= not self.is_external or (descriptor.has_headers and descriptor.enabled == 1)
                required |= (descriptor.enabled == 1) << descriptor.filter
                optional |= (descriptor.enabled < 1) << descriptor.filter
        if not request.descriptors:
            reason = Reason.NO_DESCRIPTOR if request.missing else Reason.NO_GLOBAL_LIMIT
        else:
            reason = Reason.UNCHECKED if has_headers else Reason.UNMARKED if required | optional else Reason.NOT_COUNTED
        for bucket in request.buckets:
            optional |= 1 << self.capture.local_limits[bucket.limit].filter
        is_rejected_later = bool(request.rejection and (request.descriptors or request.buckets))
        return ClientProperties(reason, bool(request.buckets), is_rejected_later, required, optional)

    def _has_later_bucket(self, request: CapturedRequest, descriptor: Descriptor) -> bool:
        return any(self.capture.local_limits[bucket.limit].filter > descriptor.filter for bucket in request.buckets)

    def _add_transition_entries(self, client: int, increments: list[tuple[Match, int]]) -> None:
        """Only one of the two rule sets decides a request, so a key that both name is incremented once."""
        distinct = {
            (window.tag, window.is_upstream_compatible, key_stem): (window, cost)
            for (rule, key_stem), cost in increments
            for window in rule.windows
        }
        for (tag, is_compatible, key_stem), (window, cost) in distinct.items():
            spec = self.specs.setdefault((tag, is_compatible), CounterSpec(tag, window, "transition", Phase.TRANSITION))
            spec.add_entry(client, key_stem, cost, False)

    def _add_rule_entries(self, client: int, phase: Phase, trace: Trace, increments: list[tuple[Match, int]]) -> None:
        # Under QUOTA_MODE, a descriptor without a rule counts as a quota that has room.
        never_rejected = self._modes.shadow or (self._modes.quota and None in trace.matches)
        quotas = [(match, cost) for match, cost in increments if match.rule.quota or self._modes.quota]
        for match, cost in increments:
            rule, key_stem = match
            descriptors = [item for item, other in zip(trace.descriptors, trace.matches, strict=True) if other == match]
            first, is_deferred = descriptors[0], descriptors[-1].is_deferred
            role: Role = "enforcing"
            if rule.shadow or never_rejected or not first.enforced or first.is_deferred:
                role = "shadow"
            elif len(quotas) > 1 and (rule.quota or self._modes.quota):
                role = "quota"
            is_partial = 0 < first.enforced < 1 or (first.enabled < 1 and self.is_external)
            for index, window in enumerate(rule.windows):
                if (spec := self.specs.get(key := (rule, index, role, is_deferred, is_partial))) is None:
                    spec = self.specs[key] = CounterSpec(
                        rule.label, window, role, phase, rule, DEFERRED_DELAY * is_deferred, is_partial
                    )
                spec.add_entry(client, key_stem, cost, len(increments) == 1)
                if is_deferred:
                    spec.decision_cost = max(spec.decision_cost, cost - descriptors[-1].cost)
                if trace.buckets and self._has_later_bucket(trace.request, first):
                    spec.precedes_local_limit = True
        if len(quotas) > 1 and not (never_rejected or any(match.rule.shadow for match, _ in quotas)):
            rules = tuple(match.rule for match, _ in quotas)
            if rules not in self.specs:
                name = " or ".join(rule.label for rule in rules)
                self.specs[rules] = CounterSpec(name, _pool_windows([rule.windows[0] for rule in rules]), "pool", phase)
            key_stems = " or ".join(match.key_stem for match, _ in quotas)
            self.specs[rules].add_entry(client, key_stems, min(cost for _, cost in quotas), False)


def _merge_increments(trace: Trace) -> list[tuple[Match, int]]:
    """A counter that two descriptors name is incremented twice."""
    if len(increments := trace.increments) < 2:
        return increments
    costs = Counter[Match]()
    for match, cost in increments:
        costs[match] += cost
    return list(costs.items())


def _pool_windows(windows: list[Window]) -> Window:
    """A bound on what quota-mode rules admit together, where a request passes while any of them has room."""
    if all(window.counts_rejections and window.seconds == windows[0].seconds for window in windows):
        return max(windows, key=lambda window: window.limit)
    longest = max(windows, key=lambda window: window.seconds)
    limit = sum(window.limit * -(-longest.micros // window.micros) for window in windows)
    return replace(longest, algorithm="token_bucket", limit=limit, burst=sum(2 * window.burst for window in windows))

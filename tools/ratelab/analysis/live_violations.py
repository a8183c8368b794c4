"""Finds, while a load runs, violations that no later request can undo. The final analysis finds each of them too."""

from collections.abc import Iterator

import numpy as np

from ratelab.analysis.bounds import Bound, Hits
from ratelab.analysis.fault_events import SETTLE_TIME, get_call_timeout
from ratelab.analysis.starvation import TIMER_ACCURACY
from ratelab.analysis.timeline import SECOND, to_microseconds
from ratelab.outcomes import ALLOWED, UNDECIDED, Reason
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import ClientIndex, CounterSpec
from ratelab.storage.recording import Rows
from ratelab.storage.run_directory import ClockOffset, RunManifest

_WORKER_CLOCK_ERROR = 5000  # microseconds


class ViolationDetector:
    def __init__(self, clients: ClientIndex, manifest: RunManifest) -> None:
        self._clients, self._scenario, self._is_external = clients, clients.scenario, manifest.is_external
        self._regions = np.array([proxy.region - 1 for proxy in manifest.get_services("envoy")])
        self._clock = ClockOffset.from_union(manifest.clocks.values())
        self._trusted_since = 0
        # A spec's entries are complete only once every client is traced.
        for index, traffic_class in enumerate(self._scenario.traffic.mix.values()):
            numbers = np.arange(traffic_class.clients)
            clients.resolve_clients(np.full_like(numbers, index), numbers, np.zeros_like(numbers))
        # Only Envoy's access log shows which of several filters ran, and on which connection.
        is_traceable = clients.has_one_call_per_request and not any(
            limit.is_per_connection for limit in clients.capture.local_limits
        )
        roles = {"enforcing": "shared_limit"} | ({} if self._is_external else {"local": "per_proxy_limit"})
        self._admitted = {
            spec: Hits(*np.zeros((4, 0), np.int64))
            for spec in clients.specs.values()
            if spec.role in roles and roles[spec.role] not in self._scenario.expect.checks
            if is_traceable and not (spec.is_partial or spec.delay)
        }

    def find_violations(self, rows: Rows, reasons: IntArray, last_fault_time: float) -> Iterator[str]:
        """`last_fault_time` is the last Unix time at which counters may have been lost or rules replaced, or 0."""
        sent, answered = rows["sent"], rows["answered"]
        if last_fault_time:
            self._trusted_since = to_microseconds(last_fault_time) + SETTLE_TIME
        elif not self._is_external and "no_silent_fail_open" not in self._scenario.expect.checks:
            # A timeout is not certain, because the machine may be overloaded.
            is_prompt = answered - sent < get_call_timeout(self._scenario) * TIMER_ACCURACY
            if (is_prompt & (reasons == Reason.UNCHECKED)).any():
                yield "a request failed open before any fault"
        if (is_undecided := np.isin(reasons, UNDECIDED)).any() and (self._is_external or last_fault_time):
            self._trusted_since = max(self._trusted_since, to_microseconds(answered[is_undecided].max()) + SETTLE_TIME)
        rows = rows[np.isin(reasons, ALLOWED)]
        clients = self._clients.resolve_clients(rows["class"], rows["client"], np.zeros(len(rows), np.int64))
        for spec in self._admitted if len(rows) else ():
            if key := self._add_hits(spec, self._build_hits(spec, rows, clients)):
                yield f"{key} admitted more than {spec.window}"

    def _build_hits(self, spec: CounterSpec, rows: Rows, clients: IntArray) -> Hits:
        """One entry for each client is enough, because fewer hits never make a violation."""
        indexes = np.searchsorted(spec.entries[:, 0], clients).clip(max=len(spec.entries) - 1)
        is_matched = spec.entries[indexes, 0] == clients
        rows, (_, counter, cost, _) = rows[is_matched], spec.entries[indexes[is_matched]].T
        is_local = spec.role == "local"
        clock = ClockOffset(0, 0) if is_local else self._clock
        return Hits(
            counter * len(self._regions) + (rows["proxy"] if is_local else self._regions[rows["proxy"]]),
            ((rows["sent"] + clock.minimum) * SECOND).astype(np.int64) - _WORKER_CLOCK_ERROR,
            ((rows["answered"] + clock.maximum) * SECOND).astype(np.int64) + _WORKER_CLOCK_ERROR,
            cost,
        )

    def _add_hits(self, spec: CounterSpec, new_hits: Hits) -> str | None:
        """Return the name of a counter that is over its limit."""
        bound, hits = Bound(spec.window), Hits(*map(np.concatenate, zip(self._admitted[spec], new_hits, strict=True)))
        since = max(self._trusted_since, int(new_hits.earliest.min(initial=hits.latest.max(initial=0))) - bound.horizon)
        self._admitted[spec] = hits = hits.select(hits.earliest >= since)
        is_busy: BoolArray = np.bincount(hits.counter, hits.cost)[hits.counter] > min(
            spec.window.limit, spec.window.burst
        )
        hits = hits.select(is_busy)
        if not (len(hits.counter) and (excess := bound.find_peak_usage(hits).excess).any()):
            return None
        return list(spec.counters)[int(hits.counter[excess.argmax()]) // len(self._regions)].removesuffix("_")

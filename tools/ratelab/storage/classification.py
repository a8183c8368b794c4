"""Derives the reason for each recorded request from Envoy's access log or, without one, from its response."""

from dataclasses import dataclass

import numpy as np

from ratelab.load.record import ABSENT, Failure, ResponseMarker
from ratelab.outcomes import OUTCOME_BY_REASON, OUTCOMES, Reason
from ratelab.storage.access_log import AccessLog
from ratelab.storage.arrays import BoolArray, IntArray
from ratelab.storage.client_index import ClientIndex
from ratelab.storage.recording import Recording, Rows

OUTCOME_INDEX = np.array([list(OUTCOMES).index(OUTCOME_BY_REASON[reason]) for reason in Reason])
"""By reason."""
DEFAULT_STATUS_ON_ERROR = 500
_REASON_BY_FAILURE = np.array([Reason[failure.name] if failure else Reason.NOT_SENT for failure in Failure], np.uint8)
_ALL_MARKERS = ResponseMarker.RATELIMITED | ResponseMarker.LOCAL | ResponseMarker.UPSTREAM


@dataclass
class ResponseClassifier:
    """The defaults describe a lab, whose Envoys mark every response."""

    clients: ClientIndex
    access_log: AccessLog | None = None
    markers: ResponseMarker = _ALL_MARKERS
    """The markers that the deployment is known to set, so that the absence of one is informative."""
    has_limit_headers: BoolArray | None = None
    """By class: whether a response without limit headers means a fail-open. None is true for all classes."""
    is_turned_away: BoolArray | None = None
    """By class."""

    def classify_rows(self, rows: Rows) -> tuple[IntArray, IntArray]:
        """Returns the reasons, and the masks of the rate limit filters that did not run."""
        sent, answered = np.floor(rows["sent"] * 1e6), np.ceil(rows["answered"] * 1e6)
        clients = self.clients.resolve_clients(rows["class"], rows["client"], self.clients.get_phases(sent, answered))
        if_unmarked = self.clients.get_property("unmarked_reason", clients).astype(np.uint8)
        if self.has_limit_headers is not None:
            if_unmarked[(if_unmarked == Reason.UNCHECKED) & ~self.has_limit_headers[rows["class"]]] = Reason.UNMARKED
        if_admitted = np.where(rows["remaining"] != ABSENT, np.uint8(Reason.WITHIN_LIMIT), if_unmarked)
        has_buckets = self.clients.get_property("has_buckets", clients)
        calls_limiter = (if_unmarked != Reason.NO_GLOBAL_LIMIT) & (if_unmarked != Reason.NO_DESCRIPTOR)
        reasons = self._infer_reasons(rows, if_admitted, calls_limiter, has_buckets)
        skipped = np.zeros(len(rows), np.uint16)
        if self.access_log:
            codes, is_rejected_later = (
                self.access_log.codes[rows["number"]],
                self.clients.get_property("is_rejected_later", clients),
            )
            reasons = self.access_log.override_reasons(codes, reasons, if_admitted, is_rejected_later)
            if self.access_log.undecided_filters.any():
                reasons, skipped = self._apply_decisions(clients, reasons, self.access_log.undecided_filters[codes])
        if self.is_turned_away is not None:
            reasons[self.is_turned_away[rows["class"]]] = Reason.TURNED_AWAY
        return np.where(rows["status"] == 0, _REASON_BY_FAILURE[rows["failure"]], reasons), skipped

    def _apply_decisions(self, clients: IntArray, reasons: IntArray, undecided: IntArray) -> tuple[IntArray, IntArray]:
        """For a chain in which the limit headers do not show which filters decided."""
        required, optional = (
            self.clients.get_property(name, clients) for name in ("required_filters", "optional_filters")
        )
        is_limited = (reasons == Reason.LOCAL) | (reasons == Reason.GLOBAL)
        has_failed_open = undecided & required != 0
        cases = {
            Reason.UNCHECKED: has_failed_open & np.isin(reasons, (Reason.WITHIN_LIMIT, Reason.UNCHECKED)),
            Reason.NO_DESCRIPTOR: np.isin(reasons, (Reason.UNCHECKED, Reason.UNMARKED)) & (required == 0),
        }
        skipped = undecided & np.where(is_limited, required | optional, optional)
        return np.select(list(cases.values()), list(cases), reasons), skipped

    def _infer_reasons(
        self, rows: Rows, if_admitted: IntArray, calls_limiter: BoolArray, has_buckets: BoolArray
    ) -> IntArray:
        lab, is_external = self.clients.scenario.lab, self.clients.is_external
        target = self.clients.scenario.target if is_external else None
        status, remaining, flags = (np.ascontiguousarray(rows[name]) for name in ("status", "remaining", "flags"))
        from_proxy, is_empty = ~has_marker(flags, ResponseMarker.UPSTREAM), has_marker(flags, ResponseMarker.EMPTY)
        is_grpc_error = has_marker(flags, ResponseMarker.GRPC_ERROR)
        may_be_api = ResponseMarker.UPSTREAM not in self.markers

        may_be_limited = np.zeros(len(rows), np.bool_)
        if ResponseMarker.RATELIMITED not in self.markers:
            may_be_limited |= calls_limiter & (
                is_grpc_error | (status == (target.rate_limited_status if target else 429))
            )
        if ResponseMarker.LOCAL not in self.markers:
            local_status = target.local_rate_limited_status if target else 429
            may_be_limited |= has_buckets & (is_grpc_error | (status == local_status))
        may_be_limited &= from_proxy & (remaining <= 0)

        # Envoy's 503 for a dead API has a body. A fail-closed response has none, unless local_reply_config adds one.
        fails_closed = lab.on_failure == "closed"
        has_error_status = (status == lab.status_on_error) | ((status == DEFAULT_STATUS_ON_ERROR) & (not target))
        may_be_closed = has_error_status & (is_empty | (is_external and fails_closed)) & (fails_closed or not target)
        may_be_closed = (may_be_closed | (is_grpc_error & fails_closed)) & from_proxy & calls_limiter
        may_be_closed &= remaining == ABSENT

        is_ambiguous = may_be_limited & may_be_closed
        if may_be_api:
            is_ambiguous |= may_be_closed | (may_be_limited & ~is_empty)
        if not target and ResponseMarker.RATELIMITED not in self.markers:  # rate_limited_status is not known.
            is_ambiguous |= from_proxy & calls_limiter & is_empty & (status >= 400) & (remaining == 0) & ~may_be_limited
        cases = {
            Reason.LOCAL: from_proxy & has_marker(flags, ResponseMarker.LOCAL),
            Reason.GLOBAL: from_proxy & has_marker(flags, ResponseMarker.RATELIMITED),
            Reason.UNKNOWN: is_ambiguous,
            Reason.NO_DECISION: may_be_closed,
            Reason.UNKNOWN_LIMIT: may_be_limited,
            # Such as a 431, which Envoy sends before it runs any filter.
            Reason.TURNED_AWAY: from_proxy
            & calls_limiter
            & (remaining == ABSENT)
            & (status // 100 == 4)
            & (not may_be_api),
        }
        return np.select(list(cases.values()), list(map(np.uint8, cases)), if_admitted)


def has_marker(flags: IntArray, marker: ResponseMarker) -> BoolArray:
    return np.asarray(flags & int(marker) != 0)


def calibrate_classifier(clients: ClientIndex, recording: Recording, fail_open_count: int | None) -> ResponseClassifier:
    """For an external deployment. What the scenario's `target` does not state is inferred from all the responses."""
    target, class_count = clients.scenario.target, len(clients.scenario.traffic.mix)
    markers, is_marked, is_served = ResponseMarker(0), np.zeros(class_count, np.bool_), np.zeros(class_count, np.bool_)
    for rows in recording.iterate_chunks():
        flags, status = rows["flags"], rows["status"]
        markers |= ResponseMarker(int(np.bitwise_or.reduce(flags)))
        is_marked[rows["class"][rows["remaining"] != ABSENT]] = True
        is_served[rows["class"][has_marker(flags, _ALL_MARKERS) | (status // 100 == 2) | (status >= 429)]] = True
    if target and not target.disable_x_envoy_ratelimited_header:
        markers |= ResponseMarker.RATELIMITED
    # A deployment that fails closed for the whole run sends no response that could show the header.
    if not target.suppress_envoy_headers if target else clients.scenario.lab.on_failure == "closed":
        markers |= ResponseMarker.UPSTREAM
    classifier = ResponseClassifier(clients, markers=markers)
    unmarked_count = sum(
        int((classifier.classify_rows(rows)[0] == Reason.UNCHECKED).sum()) for rows in recording.iterate_chunks()
    )
    if fail_open_count == 0:
        classifier.has_limit_headers = np.zeros(class_count, np.bool_)
    elif not (target and target.enable_x_ratelimit_headers) and (fail_open_count or 0) < unmarked_count:
        classifier.has_limit_headers = is_marked
    limited_classes = [index for (index, _), trace in clients.examples.items() if trace.increments or trace.buckets]
    classifier.is_turned_away = np.isin(np.arange(class_count), limited_classes) & ~is_served & ~is_marked
    return classifier

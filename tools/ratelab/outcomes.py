"""The outcome of a request, and the reason for it. The names are stored in `history.parquet` and `result.json`."""

from enum import IntEnum


class Reason(IntEnum):
    """The values index stored histories, so a new reason goes last."""

    WITHIN_LIMIT = 0
    NO_GLOBAL_LIMIT = 1
    """The route has no `rate_limits`."""
    NO_DESCRIPTOR = 2
    """The request lacks an input of the route's actions, such as a header."""
    NOT_COUNTED = 3
    """The descriptors match no rule, or an unlimited rule."""
    UNMARKED = 4
    """A rule counts the request, but the response has no limit headers and nothing indicates a limiter error."""
    LOCAL = 5
    GLOBAL = 6
    UNKNOWN_LIMIT = 7
    """The proxy rate limited the request, and the response does not identify the filter."""
    UNCHECKED = 8
    NO_DECISION = 9
    UNREACHABLE = 10
    RESET = 11
    TIMEOUT = 12
    NOT_SENT = 13
    UNRECORDED = 14
    """The load worker died before it recorded the request."""
    TURNED_AWAY = 15
    """A redirect or an error, in a class of which no response shows a limit or the API."""
    UNKNOWN = 16
    """The response is consistent with more than one outcome."""


OUTCOMES = {
    "allowed": (Reason.WITHIN_LIMIT, Reason.NO_GLOBAL_LIMIT, Reason.NO_DESCRIPTOR, Reason.NOT_COUNTED, Reason.UNMARKED),
    "limited": (Reason.LOCAL, Reason.GLOBAL, Reason.UNKNOWN_LIMIT),
    "failed_open": (Reason.UNCHECKED,),
    "failed_closed": (Reason.NO_DECISION,),
    "error": (Reason.UNREACHABLE, Reason.RESET, Reason.TIMEOUT, Reason.TURNED_AWAY, Reason.UNKNOWN),
    "dropped": (Reason.NOT_SENT, Reason.UNRECORDED),
}
OUTCOME_BY_REASON = {reason: outcome for outcome, reasons in OUTCOMES.items() for reason in reasons}

ALLOWED, LIMITED, ERRORS = OUTCOMES["allowed"], OUTCOMES["limited"], OUTCOMES["error"]
ADMITTED = (*ALLOWED, Reason.UNCHECKED)
DECIDED = (Reason.WITHIN_LIMIT, Reason.GLOBAL)
UNDECIDED = (Reason.UNCHECKED, Reason.NO_DECISION)
ANSWERED = (*ALLOWED, *LIMITED, *UNDECIDED)
INDETERMINATE = (Reason.RESET, Reason.TIMEOUT, Reason.UNRECORDED, Reason.UNKNOWN)
"""Requests that may have passed any number of the filters."""

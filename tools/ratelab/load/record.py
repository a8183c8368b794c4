"""The binary record of one request: the attempt, followed by its result. Stored runs depend on this layout."""

from enum import IntEnum, IntFlag
from struct import Struct

ABSENT = -1
WRITE_ERROR_EXIT_BASE = 100
"""A worker that cannot write its records exits with this status plus errno, because its log is on the same disk."""

# Field names, with type codes that are the same in `struct` and numpy.
_ATTEMPT = {"number": "I", "planned": "d", "proxy": "H", "class": "H", "client": "I", "sent": "d", "answered": "d"}
_RESULT = {"status": "H", "failure": "B", "flags": "B", "limit": "q", "remaining": "q", "reset": "q", "policy": "I"}
FIELDS = _ATTEMPT | _RESULT
ATTEMPT, RESULT, RECORD = (Struct("<" + "".join(fields.values())) for fields in (_ATTEMPT, _RESULT, FIELDS))


class Failure(IntEnum):
    """Why a request has no response."""

    NONE = 0
    UNREACHABLE = 1
    """Connecting failed, so the request was not delivered."""
    RESET = 2
    TIMEOUT = 3
    UNRECORDED = 4
    """The worker died. The request has no send time, but may have been sent."""


class ResponseMarker(IntFlag):
    RATELIMITED = 1
    """The response has `x-envoy-ratelimited`."""
    LOCAL = 2
    """The body is `local_rate_limited`, or the response has `x-local-rate-limit`."""
    UPSTREAM = 4
    """The response has `x-envoy-upstream-service-time`, so the request reached the API."""
    EMPTY = 8
    """The body is empty, as when Envoy fails closed. Envoy's response for an unreachable API has a body."""
    GRPC_ERROR = 16
    """The response headers have a nonzero `grpc-status`."""


def pack_failure(failure: Failure) -> bytes:
    return RESULT.pack(0, failure, 0, ABSENT, ABSENT, ABSENT, 0)


NOT_SENT = pack_failure(Failure.NONE)

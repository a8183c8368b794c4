"""Encodes a RateLimitResponse. Serialized protobuf messages merge by concatenation, so each part is cached."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from ratelab.algorithms.decision import CounterState, LimitRequest
from ratelab.limiter.messages_pb2 import RateLimitDescriptor, RateLimitRequest, RateLimitResponse
from ratelab.limiter.requests import get_entries
from ratelab.rules import Rule
from ratelab.rules.model import MAX_COUNT, UNITS, shorten_key

_UNIT_BY_SECONDS: dict[float, str] = {seconds: unit.upper() for unit, seconds in UNITS.items()}
_UNSAFE_IN_QUOTED_STRING = re.compile(r'[\0-\x1f\x7f"\\]')


def _encode_fields(**fields: Any) -> bytes:
    return RateLimitResponse(**fields).SerializeToString()


OK, OVER_LIMIT = _encode_fields(overall_code="OK"), _encode_fields(overall_code="OVER_LIMIT")
_NO_RULE = _encode_fields(statuses=[{"code": "OK"}])
_UNLIMITED = _encode_fields(statuses=[{"code": "OK", "limit_remaining": MAX_COUNT}])


def _ceil_seconds(micros: int) -> int:
    return min((micros + 999_999) // 1_000_000, MAX_COUNT)


def encode_decision(request: LimitRequest, states: Sequence[CounterState], is_rejected: bool) -> bytes:
    parts, index = [OVER_LIMIT if is_rejected else OK], 0
    for match in request.matches:
        if match is None:
            parts.append(_NO_RULE)
        elif (rule := match[0]).windows:
            remaining, reset, _, window_index = states[index]
            reset_seconds = (reset + 999_999) // 1_000_000  # inlined: this runs for every descriptor
            parts.append(_encode_status(rule, window_index, remaining if remaining >= 0 else -1, reset_seconds))
            index += 1
        else:
            parts.append(_UNLIMITED)
    return b"".join(parts)


@lru_cache(maxsize=16384)
def _encode_status(rule: Rule, window_index: int, remaining: int, reset_seconds: int) -> bytes:
    status = (response := RateLimitResponse()).statuses.add()
    status.MergeFromString(_encode_limit(rule, window_index, remaining < 0))
    status.limit_remaining = min(max(remaining, 0), MAX_COUNT)
    status.duration_until_reset.seconds = min(reset_seconds, MAX_COUNT)
    return response.SerializeToString()


@lru_cache(maxsize=16384)
def _encode_limit(rule: Rule, window_index: int, is_exceeded: bool) -> bytes:
    window = rule.windows[window_index]
    # Envoy copies the name into x-ratelimit-limit, between quotes and without escaping.
    name = _UNSAFE_IN_QUOTED_STRING.sub(lambda match: quote(match[0]), (window.name or rule.name).strip())
    unit = _UNIT_BY_SECONDS.get(window.seconds, "UNKNOWN")
    limit = {"requests_per_unit": window.limit, "unit": unit, "name": shorten_key(name)}
    code = "OVER_LIMIT" if is_exceeded and not rule.shadow else "OK"
    return RateLimitResponse.DescriptorStatus(code=code, current_limit=limit).SerializeToString()


def encode_retry_after(request: LimitRequest, states: Sequence[CounterState]) -> bytes:
    """The time until every limit that rejected the request would admit it."""
    pairs = zip(request.increments, states, strict=True)
    longest_reset = max(reset for (rule, _, _), (remaining, reset, _, _) in pairs if remaining < 0 and not rule.shadow)
    return _encode_header("retry-after", _ceil_seconds(longest_reset))


@lru_cache(maxsize=16384)
def needs_policy_header(rule: Rule) -> bool:
    """Envoy derives a window's length from its unit, so it cannot describe a window of ten seconds."""
    return any(window.seconds not in _UNIT_BY_SECONDS for window in rule.windows)


def encode_policy_headers(request: LimitRequest, states: Sequence[CounterState]) -> bytes:
    return b"".join([_encode_policy(rule, states[index][3]) for index, (rule, _, _) in enumerate(request.increments)])


@lru_cache(maxsize=16384)
def _encode_policy(rule: Rule, window_index: int) -> bytes:
    window = rule.windows[window_index]
    if window.seconds in _UNIT_BY_SECONDS:
        return b""
    name = f';name="{window.name}"' if window.name else ""
    return _encode_header("x-ratelimit-policy", f"{window.limit};w={window.seconds:.12g}{name}")


def encode_limit_headers(names: Sequence[str], request: LimitRequest, states: Sequence[CounterState]) -> bytes:
    """Limit, remaining and reset of the last exceeded ordinary limit, or else of the first with the least remaining."""
    values: tuple[int, ...] = ()
    min_remaining = MAX_COUNT
    for (rule, _, _), (remaining, reset, _, window_index) in zip(request.increments, states, strict=True):
        is_rejecting = remaining < 0 and not (rule.shadow or rule.quota or request.modes.quota)
        if is_rejecting or max(remaining, 0) < min_remaining:
            min_remaining = max(remaining, 0)
            values = rule.windows[window_index].limit, min_remaining, _ceil_seconds(reset)
    return b"".join(map(_encode_header, names, values))


@lru_cache(maxsize=4096)
def _encode_header(name: str, value: object) -> bytes:
    return _encode_fields(response_headers_to_add=[{"key": name, "value": str(value)}])


def encode_dynamic_metadata(message: RateLimitRequest, request: LimitRequest, states: Sequence[CounterState]) -> bytes:
    """The request itself, and the merged `metadata` of the rules that admitted it."""
    fields = {"domain": message.domain, "descriptors": list(map(_describe_descriptor, message.descriptors))}
    metadata: Mapping[str, object] = {}
    for (rule, _, _), (remaining, *_) in zip(request.increments, states, strict=True):
        if remaining >= 0 or rule.shadow:
            metadata = _merge_metadata(metadata, rule.metadata)
    optional_fields = {"hitsAddend": message.hits_addend, "metadata": metadata}
    return _encode_fields(dynamic_metadata=fields | {name: value for name, value in optional_fields.items() if value})


def _describe_descriptor(descriptor: RateLimitDescriptor) -> dict[str, object]:
    fields: dict[str, object] = {"entries": [f"{key}={value}" for key, value in get_entries(descriptor)]}
    if descriptor.HasField("limit"):
        fields["limit"] = " ".join(str(descriptor.limit).replace(": ", ":").split())
    if descriptor.HasField("hits_addend"):
        fields["hitsAddend"] = descriptor.hits_addend.value
    return fields


def _merge_metadata(first: Any, second: Any) -> Any:
    """Merge mappings recursively. For other values, `first` takes precedence."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first
    return second | {key: _merge_metadata(value, second.get(key)) for key, value in first.items()}

"""Parses a RateLimitRequest, and matches its descriptors to rules."""

from google.protobuf.message import DecodeError

from ratelab.limiter.messages_pb2 import RateLimitDescriptor, RateLimitRequest
from ratelab.rules import Entries, Match, RuleSet
from ratelab.rules.model import MAX_COUNT, UNITS, UNITS_BY_NUMBER, LimitOverride

SHOULD_RATE_LIMIT = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
MAX_MESSAGE_BYTES = 4 * 2**20  # gRPC's default, which envoyproxy/ratelimit uses


class BadRequestError(Exception):
    """The request is invalid, regardless of the state of the store."""


def parse_request(message: bytes) -> RateLimitRequest:
    try:
        request = RateLimitRequest.FromString(message)
    except DecodeError:
        raise BadRequestError(f"the message of {len(message)} bytes is not a RateLimitRequest") from None
    if not request.domain:
        raise BadRequestError("domain is empty; expected the domain of a rule file")
    if not request.descriptors:
        raise BadRequestError("descriptors is empty; expected at least one")
    return request


def get_entries(descriptor: RateLimitDescriptor) -> Entries:
    """Bytes that are not UTF-8 become `\\xNN`. An error would let a client bypass every limit under fail-open."""
    entries = []
    for entry in descriptor.entries[:]:  # slicing is faster than protobuf's iterator
        value: str | bytes = entry.value
        entries.append((entry.key, value.decode(errors="backslashreplace") if isinstance(value, bytes) else value))
    return entries


def get_cost(request: RateLimitRequest, descriptor: RateLimitDescriptor) -> int:
    """The descriptor's `hits_addend`, which may be 0, else the request's, else 1. Negative for a refund."""
    cost = descriptor.hits_addend.value if descriptor.HasField("hits_addend") else request.hits_addend or 1
    if cost > MAX_COUNT:
        cost = MAX_COUNT + 1  # above every limit
    return -cost if descriptor.is_negative_hits else cost


def get_override(descriptor: RateLimitDescriptor) -> LimitOverride | None:
    if not descriptor.HasField("limit"):
        return None
    if not (unit := UNITS_BY_NUMBER.get(descriptor.limit.unit)):
        raise BadRequestError(f"limit.unit is {descriptor.limit.unit}; expected one of {', '.join(UNITS).upper()}")
    return unit, descriptor.limit.requests_per_unit


def match_descriptor(ruleset: RuleSet, domain: str, descriptor: RateLimitDescriptor) -> Match | None:
    return ruleset.match(domain, get_entries(descriptor), get_override(descriptor))

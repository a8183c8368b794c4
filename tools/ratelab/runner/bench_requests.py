"""Derives the requests of `ratelab bench` from rules: one class for each rule, with one descriptor."""

import secrets
from typing import NamedTuple

from ratelab.errors import InputError
from ratelab.limiter.messages_pb2 import RateLimitRequest
from ratelab.load.plan import CLIENT_PLACEHOLDER
from ratelab.rules import Rule, RuleSet

MAX_CLASSES = 1000


class BenchClass(NamedTuple):
    rule: Rule
    message: bytes
    """A serialized RateLimitRequest, with a placeholder for the client."""
    counter_count: int
    is_exclusive: bool
    """Whether its counters are new. A rule for one exact value has a counter that other clients may use."""


def build_bench_classes(ruleset: RuleSet, counter_count: int) -> list[BenchClass]:
    """Each call returns new counters. `counter_count` is divided among the rules that accept any value."""
    client_value = f"ratelab-{secrets.token_hex(4)}-{CLIENT_PLACEHOLDER}"
    classes: dict[str, BenchClass] = {}
    for rule in ruleset.rules:
        entries = [(key, (pattern or "*").replace("*", client_value, 1)) for key, pattern in rule.path]
        if (match := ruleset.match(rule.domain, entries)) and match.rule.windows and len(classes) < MAX_CLASSES:
            descriptor = {"entries": [{"key": key, "value": value} for key, value in entries]}
            message = RateLimitRequest(domain=rule.domain, descriptors=[descriptor]).SerializeToString()
            classes[match.key_stem] = BenchClass(match.rule, message, 1, client_value in match.key_stem)
    if not classes:
        raise InputError("--rules", "no rule has a limit", "Add a rate_limit with a unit and requests_per_unit.")
    share = max(1, counter_count // max(1, sum(item.is_exclusive for item in classes.values())))
    return [item._replace(counter_count=share) if item.is_exclusive else item for item in classes.values()]

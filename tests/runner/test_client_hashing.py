"""A hashed client matches the same rules as its value, and has the Redis key that the analysis expects."""

import json
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.envoy.capture import Capture, ClassCapture
from ratelab.envoy.trace import CapturedRequest, Descriptor
from ratelab.runner.client_hashing import ClientHasher
from ratelab.scenario.loading import parse_scenario

PATTERNS = ["", "vip", "x_*", "*_z", "x_*y*"]
VALUES = ["vip", *map("".join, product(["", "x_"], ["secret"], ["", "y", "_1"], ["", "_z"]))]
NODES = [{"key": "user", "value": value, "rate_limit": {"unit": "hour", "requests_per_unit": 1}} for value in PATTERNS]
SCENARIO = parse_scenario(json.dumps({"rules": {"domain": "api", "descriptors": NODES}}), "scenario")


@settings(max_examples=30)
@given(st.sets(st.sampled_from(VALUES), min_size=1))
def test_hashing_keeps_rules_and_counters_and_hides_values(values):
    requests = [CapturedRequest("/", (Descriptor("api", (("user", value),)),)) for value in sorted(values)]
    capture = Capture(local_limits=[], classes={"all": ClassCapture(requests)})
    hasher = ClientHasher(SCENARIO, capture)
    stems = set()
    for client in range(len(values)):
        (old,), (new,) = (
            side.trace_client("all", client, SCENARIO.ruleset).matches for side in (capture, hasher.capture)
        )
        assert (new.rule, hasher.hash_redis_key(f"{old.key_stem}3600")) == (old.rule, f"{new.key_stem}3600")
        stems.add(new.key_stem)
    assert len(stems) == len(values)
    assert "secret" not in hasher.capture.dump_json() + hasher.scrub_text(" ".join(values)) + hasher.hash_redis_key(
        "api_secret_0"
    )

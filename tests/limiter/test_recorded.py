"""The responses, listings and counters that were recorded from envoyproxy/ratelimit."""

import json
import re
import time
from pathlib import Path

import grpc
import pytest
from google.protobuf import json_format

from ratelab.limiter.grpc import SHOULD_RATE_LIMIT
from ratelab.limiter.messages_pb2 import RateLimitRequest, RateLimitResponse
from ratelab.rules.model import UNITS
from support.limiter import Limiter

SUITES = json.loads((Path(__file__).parents[1] / "data" / "decisions.json").read_text())
UNTIL_END = "<until the window ends>"


def send_json(limiter, request):
    response = limiter.post_json(request)
    return response.status_code, None if response.status_code == 400 else response.json()


def send_grpc(limiter, request):
    with grpc.insecure_channel(f"127.0.0.1:{limiter.grpc_port}") as channel:
        method = channel.unary_unary(
            SHOULD_RATE_LIMIT, RateLimitRequest.SerializeToString, RateLimitResponse.FromString
        )
        try:
            body = json_format.MessageToDict(method(json_format.ParseDict(request, RateLimitRequest())))
        except grpc.RpcError:
            return 400, None
    return 200 if body["overallCode"] == "OK" else 429, body


def replace_reset_times(body, sent_at):
    resets = set()
    for status in body["statuses"]:
        if "durationUntilReset" in status:
            length, reset = UNITS[status["currentLimit"]["unit"].lower()], int(status["durationUntilReset"][:-1])
            assert length - int(time.time()) % length <= reset <= length - int(sent_at) % length
            status["durationUntilReset"] = UNTIL_END
            resets.add(str(reset))
    for header in body.get("responseHeadersToAdd", []):
        if header["key"] == "RateLimit-Reset" and header["value"] in resets:
            header["value"] = UNTIL_END
    return body


@pytest.mark.parametrize(("send_request", "store"), [(send_json, "redis"), (send_grpc, "redis"), (send_json, "memory")])
@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: "".join(suite["settings"]) or "defaults")
def test_responses_match_the_recording(suite, send_request, store, redis, tmp_path):
    with Limiter(tmp_path, suite["files"], BACKEND_TYPE=store, **redis.environment, **suite["settings"]) as limiter:
        limiter.wait_healthy()
        for call in suite["calls"]:
            sent_at = time.time()
            status, body = send_request(limiter, call["request"])
            assert (status, body and replace_reset_times(body, sent_at)) == (call["status"], call["answer"]), call
        assert limiter.get_listing() == sorted(suite["rlconfig"])
    if store == "redis":
        counters = {
            re.sub(r"\d+$", "<window start>", key): int(redis.client.get(key)) for key in redis.client.keys("*")
        }
        assert counters == suite["counters"]
        assert all(redis.client.ttl(key) > 0 for key in redis.client.keys("*"))

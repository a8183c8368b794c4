"""A capture equals what an unmodified Envoy does, also for the clients that a template stands for."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from random import Random

import grpc
import pytest

from ratelab.envoy.capture import Capture, capture_traffic
from ratelab.envoy.session import CaptureSession
from ratelab.envoy_config.sources import load_envoy_config
from ratelab.errors import InputError
from ratelab.limiter.messages_pb2 import RateLimitRequest, RateLimitResponse
from ratelab.scenario.loading import load_scenario, parse_scenario
from ratelab.scenario.traffic import TrafficClass
from support import envoy_config
from support.envoy import build_direct_route, build_listener, start_envoy
from support.envoy_config import (
    ON,
    build_bucket,
    build_generic_key,
    build_global_filter,
    build_global_override,
    build_header_action,
    build_local_filter,
    build_local_override,
    build_rate_limit,
    write_config,
)
from support.production import build_filter, build_metadata_action

VALUES = ["", "free", "free tier", "a,b", "é", "%41", "%REQ(x-a)%"]
PATHS = ["/", "/api", "/api/", "/api/x?q=1", "/API/x", "//api", "/a/../api"]
HOSTS = ["a.example", "A.Example", "a.example:80", "x.a.example", "b.example", "b.other"]
BY_USER = build_rate_limit(build_header_action("x-user", "user"))


@pytest.fixture(scope="module")
def service():
    """A rate limit service that allows everything. Yields its port and the received requests."""
    calls = []

    def allow_request(call, _):
        calls.append(call)
        return RateLimitResponse(overall_code=1)

    method = grpc.unary_unary_rpc_method_handler(
        allow_request, RateLimitRequest.FromString, RateLimitResponse.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler(
        "envoy.service.ratelimit.v3.RateLimitService", {"ShouldRateLimit": method}
    )
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port, calls
    server.stop(0)


def send_request(connection, traffic_class, calls):
    calls.clear()
    connection.request(
        traffic_class.method,
        traffic_class.path,
        headers={name: text.encode() for name, text in traffic_class.headers.items()},
    )
    response = connection.getresponse()
    response.read()
    descriptors = [
        (
            call.domain,
            [(item.key, item.value) for item in element.entries],
            element.hits_addend.value if element.HasField("hits_addend") else 1,
        )
        for call in calls
        for element in call.descriptors
    ]
    return response.status, descriptors


def generate_request(random, listener_name):
    headers = {"x-a": random.choice(VALUES)} if random.random() < 0.8 else {}
    return TrafficClass(
        path=random.choice(PATHS), headers=headers | {"host": random.choice(HOSTS)}, listener=listener_name
    )


def generate_listener(random):
    """Limits in every scope that Envoy reads them from, with the scope's name as their value."""

    def include_randomly(chance, **fields):
        return fields if random.random() < chance else {}

    def build_limits(scope):
        ordinary = build_rate_limit(
            build_generic_key(scope),
            **include_randomly(0.3, hits_addend={"number": 10}),
            **include_randomly(0.2, stage=1),
        )
        return [ordinary, build_rate_limit(build_header_action("x-a", scope), {"destination_cluster": {}})]

    def build_per_filter_config(scope):
        embedded = include_randomly(
            0.4, rate_limits=[build_rate_limit(build_generic_key(f"per {scope}"), hits_addend={"number": 5})]
        )
        options = include_randomly(0.7, vh_rate_limits=random.choice(["OVERRIDE", "INCLUDE", "IGNORE"]))
        global_config = build_global_override(**embedded, **options, **include_randomly(0.3, domain=scope))
        wrapper = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig"}
        wrapped = [
            {envoy_config.GLOBAL: wrapper | item}
            for item in ({"disabled": True}, {"config": global_config[envoy_config.GLOBAL]})
        ]
        descriptor = {
            "entries": [{"key": random.choice(["k", "route"]), "value": "free"}],
            "token_bucket": build_bucket(0),
        }
        local = build_local_override(
            token_bucket=build_bucket(random.choice([0, 10**6, 10**6])),
            **random.choice([ON, ON, {}]),
            **include_randomly(0.6, descriptors=[descriptor]),
            **include_randomly(0.5, rate_limits=[build_rate_limit(build_header_action("x-a", "k"))]),
        )
        return {
            "typed_per_filter_config": random.choice([{}, {}, {}, global_config, global_config, *wrapped])
            | include_randomly(0.3, **local)
        }

    def build_route(prefix):
        action = {
            "cluster": "echo",
            **include_randomly(0.5, rate_limits=build_limits("route")),
            **include_randomly(0.1, include_vh_rate_limits=True),
        }
        return {"match": {"prefix": prefix}, "route": action} if random.random() < 0.9 else build_direct_route(prefix)

    def build_host(domain):
        routes = [build_route(prefix) | build_per_filter_config("route") for prefix in ("/api/", "/api", "/")]
        return {
            "name": domain,
            "domains": [domain],
            "routes": routes,
            **include_randomly(0.7, rate_limits=build_limits(domain)),
            **build_per_filter_config(domain),
        }

    global_config = build_global_filter(
        "edge",
        **include_randomly(0.15, rate_limits=[build_rate_limit(build_generic_key("filter"))]),
        **include_randomly(0.2, stage=1),
    )
    local = build_local_filter(**include_randomly(0.1, token_bucket=build_bucket(0), **ON))
    listener = build_listener([], (local, global_config | include_randomly(0.15, disabled=True)))
    hosts = [build_host(domain) for domain in random.sample(["*", "a.example", "*.example", "*.a.example", "b.*"], 4)]
    envoy_config.get_connection_manager(listener)["route_config"] = {
        "virtual_hosts": hosts,
        **build_per_filter_config("table"),
    }
    return listener


def test_capture_equals_an_unmodified_envoy(api, service, tmp_path):
    random, (port, calls), statuses = Random(4), service, set()
    listeners = [generate_listener(random) | {"name": f"listener-{index}"} for index in range(30)]
    config = load_envoy_config(write_config(tmp_path / "envoy.json", listeners))
    with (
        start_envoy(*listeners, clusters=envoy_config.build_clusters(api, port)) as proxy,
        CaptureSession(config) as session,
    ):
        for listener, listener_port in zip(listeners, proxy.ports, strict=True):
            classes = [generate_request(random, listener["name"]) for _ in range(25)]
            with closing(HTTPConnection("127.0.0.1", listener_port)) as connection:
                for traffic_class, request in zip(classes, session.capture_requests(classes), strict=True):
                    is_rejected = any(not session.local_limits[bucket.limit].max_tokens for bucket in request.buckets)
                    captured = [(item.domain, list(item.entries), item.cost) for item in request.descriptors]
                    status, actual = send_request(connection, traffic_class, calls)
                    assert (status == 429, actual) == (is_rejected, [] if is_rejected else captured), traffic_class
                    statuses.add(status)
    assert statuses == {200, 404, 429}


def capture_class(routes, **settings):
    document = {"routes": routes, "traffic": {"requests": 1, "mix": {"all": settings}}}
    capture = capture_traffic(parse_scenario(json.dumps(document), "scenario.yaml"))
    assert Capture.model_validate_json(capture.dump_json()) == capture
    return capture


def list_entries(capture, client):
    return [(*descriptor.entries, descriptor.cost) for descriptor in capture.get_request("all", client).descriptors]


def test_a_million_clients_become_one_template_for_each_cost():
    by_network = build_rate_limit(
        {"masked_remote_address": {"v4_prefix_mask_len": 20}}, hits_addend={"format": "%REQ(x-cost)%"}
    )
    headers = {"x-user": "u{client}", "x-forwarded-for": "{address}", "x-cost": "{choice: 1|5|20}"}
    capture = capture_class([{"prefix": "/", "rate_limits": [BY_USER, by_network]}], clients=1_000_000, headers=headers)
    assert len(capture.classes["all"].requests) == 3
    assert list_entries(capture, 654_322) == [
        (("user", "u654322"), 1),
        (("masked_remote_address", "100.73.240.0/20"), 5),
    ]


@pytest.mark.parametrize(
    ("header", "string_match"),
    [("x-user", {"exact": "u1717"}), ("x-user", {"suffix": "717"}), ("x-forwarded-for", {"exact": "100.64.6.182"})],
)
def test_no_template_hides_a_client_that_the_config_singles_out(header, string_match):
    routes = [
        {"prefix": "/", "headers": [{"name": header, "string_match": string_match}]},
        {"prefix": "/", "rate_limits": [BY_USER]},
    ]
    capture = capture_class(routes, clients=1800, headers={"x-user": "u{client}", "x-forwarded-for": "{address}"})
    assert [list_entries(capture, client) for client in (1716, 1717)] == [[(("user", "u1716"), 1)], []]


def test_shorthand_needs_no_quotes_around_text():
    text = """routes:
    - prefix: /
      headers: [{name: x-version, string_match: {exact: 2}}, {name: x-beta, exact_match: true, invert_match: no}]
      rate_limits: [{actions: [{generic_key: {descriptor_value: 007}}, {remote_address: }, {destination_cluster: {}}]}]
traffic: {mix: {all: {headers: {x-version: 2, x-beta: true}}}}"""
    entries = ("generic_key", "007"), ("remote_address", "127.0.0.1"), ("destination_cluster", "echo")
    assert list_entries(capture_traffic(parse_scenario(text, "scenario.yaml")), 0) == [(*entries, 1)]


def test_a_random_descriptor_is_refused(tmp_path):
    script = (
        'function envoy_on_request(h) h:streamInfo():dynamicMetadata():set("lua", "n", tostring(math.random())) end'
    )
    route = envoy_config.build_route("/", build_rate_limit(build_metadata_action("n", "lua", "n")))
    filters = (
        build_filter("lua", "lua.v3.Lua", default_source_code={"inline_string": script}),
        build_global_filter("edge"),
    )
    write_config(tmp_path / "envoy.json", build_listener([route], filters))
    with pytest.raises(InputError, match="different limits to identical requests of free"):
        capture_traffic(load_scenario(write_config(tmp_path / "scenario.yaml", {"envoy": "envoy.json"})))

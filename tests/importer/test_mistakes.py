"""Common silent misconfigurations. `check` detects each from the files, and a run detects it from the responses."""

import json
import socket
import subprocess
import sys
from dataclasses import dataclass, field, replace

import pytest

from support.envoy import build_listener
from support.envoy_config import (
    HEADERS,
    ON,
    build_bucket,
    build_generic_key,
    build_global_filter,
    build_header_action,
    build_local_filter,
    build_local_override,
    build_rate_limit,
    build_route,
    build_rule,
    get_virtual_hosts,
    write_config,
)
from support.waiting import reserve_ports, wait_until

PLAN, PATH = (
    build_rate_limit(build_header_action("x-plan", "plan")),
    build_rate_limit(build_header_action(":path", "path")),
)
USER = build_rate_limit(build_header_action("x-user", "user"))
FREE = {"free": {"headers": {"x-plan": "free"}}}
PER_USER = {
    "descriptors": [{"entries": [{"key": "user"}], "token_bucket": build_bucket(1)}],
    "token_bucket": build_bucket(1000),
}
SELECTED = {"header_value_match": {"descriptor_value": "free", "headers": [{"name": "x-plan"}]}}
LOCAL_ROUTE = {"prefix": "/local", "token_bucket": build_bucket(2)}


def build_scenario_route(*rate_limits, prefix="/"):
    return {"prefix": prefix, "rate_limits": list(rate_limits)}


@dataclass
class Mistake:
    envoy_routes: list
    scenario_routes: list
    warning: str
    setting: str
    """The setting or value that a finding of the run names."""
    totals: dict
    rules: list = field(default_factory=lambda: [build_rule("plan", "free", 3)])
    mix: dict = field(default_factory=lambda: FREE)
    filter: dict = field(default_factory=lambda: build_global_filter("edge", **HEADERS))
    host_limits: tuple = ()
    requests: int = 10
    limiter_delay: float = 0

    @property
    def listener(self):
        listener = build_listener(self.envoy_routes, (build_local_filter(), self.filter))
        get_virtual_hosts(listener)[0]["rate_limits"] = list(self.host_limits)
        return listener

    @property
    def rule_file(self):
        return {"domain": "edge", "descriptors": self.rules}

    @property
    def scenario(self):
        traffic = {"requests": self.requests, "timeout": "60s", "mix": self.mix}
        return {"rules": self.rule_file, "routes": self.scenario_routes, "traffic": traffic}


MISTAKES = {
    "the timeout is on grpc_service": Mistake(
        [build_route("/", PLAN)],
        [build_scenario_route(PLAN)],
        filter=build_global_filter("edge", {"timeout": "1s"}, timeout=None, **HEADERS),
        limiter_delay=0.5,
        warning="takes over 20 ms gets no decision. Move grpc_service.timeout beside domain",
        setting="timeout",
        totals={"failed_open": 10},
    ),
    "an action needs a header": Mistake(
        [
            build_route(
                "/", build_rate_limit(build_header_action("x-plan", "plan"), build_header_action("x-user", "user"))
            )
        ],
        [build_scenario_route(PLAN)],
        rules=[build_rule("plan", "free", 3, descriptors=[build_rule("user", "", 3)])],
        warning="this limit is bypassed if the request has no x-user header",
        setting="header",
        totals={"allowed": 10},
    ),
    "a path is exact": Mistake(
        [build_route("/", PATH)],
        [build_scenario_route(PATH)],
        rules=[build_rule("path", "/api/", 2)],
        mix={"below": {"path": "/api/x"}, "query": {"path": "/api/?a=1"}},
        warning="path=/api/ is exact: it misses sub-paths and query strings",
        setting="path=/api/",
        totals={"allowed": 10},
    ),
    "a wildcard is not shared": Mistake(
        [build_route("/", build_rate_limit(build_header_action("x-file", "file")))],
        [build_scenario_route(build_rate_limit(build_header_action("x-file", "file")))],
        rules=[build_rule("file", "files/*", 2)],
        mix={"files": {"clients": 10, "headers": {"x-file": "files/{client}"}}},
        warning="each value that fits files/* gets a counter of its own",
        setting="share_threshold",
        totals={"allowed": 10},
    ),
    "the key is header_match": Mistake(
        [build_route("/", build_rate_limit(SELECTED))],
        [
            build_scenario_route(
                build_rate_limit(
                    {"header_value_match": SELECTED["header_value_match"] | {"descriptor_key": "header_value_match"}}
                )
            )
        ],
        rules=[build_rule("header_value_match", "free", 3)],
        warning="edge has no key header_match. Did you mean header_value_match?",
        setting="key",
        totals={"allowed": 10},
    ),
    "a rejection consumes the group quota": Mistake(
        [build_route("/", build_rate_limit(build_generic_key("group")), build_rate_limit(build_generic_key("route")))],
        [
            build_scenario_route(
                build_rate_limit(build_generic_key("group")), build_rate_limit(build_generic_key("route"))
            )
        ],
        rules=[build_rule("generic_key", "group", 10), build_rule("generic_key", "route", 3)],
        requests=5,
        warning="a request that edge.generic_key_route rejects still consumes edge.generic_key_group",
        setting="STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT",
        totals={"allowed": 3, "limited": 2},
    ),
    "clients are evicted": Mistake(
        [build_route("/", per_filter=build_local_override(rate_limits=[USER], **PER_USER, **ON))],
        [{"prefix": "/", "local_rate_limits": [USER], **PER_USER}],
        mix={"users": {"clients": 50, "headers": {"x-user": "u{client}"}}},
        requests=200,
        warning="keeps the buckets of only 20 clients",
        setting="max_dynamic_descriptors",
        totals={"allowed": 180, "limited": 20},
    ),
    "the virtual host's limits reach /local": Mistake(
        [build_route("/local", per_filter=build_local_override(token_bucket=build_bucket(8), **ON)), build_route("/")],
        [LOCAL_ROUTE | {"token_bucket": build_bucket(8)}, build_scenario_route(PLAN)],
        host_limits=(PLAN,),
        mix={"local": {"path": "/local", "headers": {"x-plan": "free"}}},
        warning="the rate_limits of the virtual host, or of the filter, also limit /local",
        setting="rate_limits",
        totals={"allowed": 3, "limited": 7},
    ),
    "a bucket is not enabled": Mistake(
        [build_route("/local", per_filter=build_local_override(token_bucket=build_bucket(2)))],
        [LOCAL_ROUTE],
        mix={"local": {"path": "/local"}},
        warning="this local bucket rejects nothing, with filter_enabled and filter_enforced at 0%",
        setting="filter_enforced",
        totals={"allowed": 10},
    ),
    "the domains differ": Mistake(
        [build_route("/", PLAN)],
        [build_scenario_route(PLAN)],
        filter=build_global_filter("egde", **HEADERS),
        warning="Envoy sends the domain egde, but the rules have edge",
        setting="domain",
        totals={"allowed": 10},
    ),
    "hits_addend is on a route action": Mistake(
        [build_route("/", PLAN | {"hits_addend": {"number": 10}})],
        [build_scenario_route(PLAN | {"hits_addend": {"number": 10}})],
        rules=[build_rule("plan", "free", 30)],
        warning="hits_addend is ignored on a route action",
        setting="hits_addend",
        totals={"allowed": 10},
    ),
}


# A finding names each of these only for its own mistake.
EXCLUSIVE_SETTINGS = (
    "share_threshold",
    "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT",
    "max_dynamic_descriptors",
    "filter_enforced",
    "hits_addend",
)


def start_relay(deployment, port, seconds):
    relay_port, control = reserve_ports(2)
    options = [f"relay={relay_port}", "--control", control, "--to", port, "--protocol", "http2"]
    relay = deployment.enter_context(subprocess.Popen([sys.executable, "-m", "ratelab.relay", *map(str, options)]))
    deployment.callback(relay.kill)
    with wait_until(lambda: socket.create_connection(("127.0.0.1", control))) as connection:
        connection.sendall(json.dumps({"slow": ["slow", [], None, seconds]}).encode() + b"\n")
        connection.recv(64)
    return relay_port


def run_mistake(mistake, deployment, ratelab, admin=True):
    port = deployment.start_limiter(mistake.rule_file).grpc_port
    proxy = deployment.start_envoy(
        mistake.listener, start_relay(deployment, port, mistake.limiter_delay) if mistake.limiter_delay else port
    )
    flags = ["--target", proxy.urls[0], *(["--admin", proxy.admin] if admin else [])]
    return ratelab("run", write_config("scenario.yaml", mistake.scenario), *flags, "--out", "run")


@pytest.mark.parametrize("name", MISTAKES)
def test_check_detects_mistake_in_envoy_config(name, ratelab):
    mistake = MISTAKES[name]
    output = ratelab(
        "check", write_config("envoy.json", mistake.listener), write_config("rules.yaml", mistake.rule_file)
    )
    assert output.code == 0
    assert [other_name for other_name, other in MISTAKES.items() if other.warning in output.text] == [name]


@pytest.mark.parametrize("name", MISTAKES)
def test_run_detects_mistake(name, deployment, ratelab):
    mistake = MISTAKES[name]
    output = run_mistake(mistake, deployment, ratelab)
    assert {outcome: output.result["totals"][outcome] for outcome in mistake.totals} == mistake.totals
    assert mistake.setting in output.findings
    assert [
        setting for setting in EXCLUSIVE_SETTINGS if setting in output.findings and setting != mistake.setting
    ] == []


@pytest.mark.parametrize("name", ["the timeout is on grpc_service", "hits_addend is on a route action"])
def test_run_detects_mistake_from_status_codes_alone(name, deployment, ratelab):
    mistake = MISTAKES[name]
    config = {key: value for key, value in mistake.filter["typed_config"].items() if key not in HEADERS}
    output = run_mistake(
        replace(mistake, filter=mistake.filter | {"typed_config": config}), deployment, ratelab, admin=False
    )
    assert (output.code, output.checks["shared_limit"]) == (1, "fail")
    assert mistake.setting in output.findings


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"lab": {"timeout": "20ms"}, "faults": [{"slow": "ratelimit", "by": "50ms"}]}, "exceeds the filter's timeout"),
        (
            {
                "routes": [
                    build_scenario_route(
                        build_rate_limit(build_header_action("x-plan", "plan"), build_header_action("x-user", "user"))
                    )
                ]
            },
            "the request has no x-user header",
        ),
        (
            {"routes": [build_scenario_route(build_rate_limit(SELECTED))]},
            "the descriptor (header_match) matches no rule",
        ),
        ({"routes": [build_scenario_route(PLAN) | {"domain": "egde"}]}, "sends the domain egde"),
        (MISTAKES["a path is exact"].scenario, "path=/api/ is exact, and misses /api/x"),
        (MISTAKES["a rejection consumes the group quota"].scenario, "rejects still consumes edge.generic_key_group"),
        (MISTAKES["clients are evicted"].scenario, "users has 50 clients, but max_dynamic_descriptors is 20"),
    ],
)
def test_check_detects_mistake_in_scenario(changes, warning, ratelab):
    assert warning in ratelab("check", write_config("scenario.yaml", changes)).text

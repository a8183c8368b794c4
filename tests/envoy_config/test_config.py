"""Reads Envoy configs in each supported format."""

import json
import re
from pathlib import Path

import pytest
import requests
import yaml

from ratelab.envoy.binary import BINARY_VARIABLE
from ratelab.envoy.capture import capture_traffic
from ratelab.errors import InputError
from ratelab.importer.builder import ScenarioBuilder
from ratelab.scenario.stack import TargetSettings
from support.control_planes import build_istio_dump, to_camel_case
from support.envoy import BINARY, build_cluster, build_direct_route, build_listener, start_envoy
from support.envoy_config import (
    ALWAYS,
    HEADERS,
    LOCAL,
    ON,
    build_bucket,
    build_generic_key,
    build_global_filter,
    build_global_override,
    build_header_action,
    build_local_filter,
    build_local_override,
    build_rate_limit,
    build_route,
    get_connection_manager,
    get_virtual_hosts,
    write_config,
)
from support.production import build_filter

DATA = Path(__file__).parents[1] / "importer/data"
CONFIG = yaml.safe_load((DATA / "envoy.yaml").read_text())
RULES = [DATA / "rules.yaml"]
ALL = build_rate_limit(build_generic_key("all"))


@pytest.fixture
def load_config(tmp_path):
    return lambda content, rules=(): ScenarioBuilder.load_files(rules, write_config(tmp_path / "envoy.json", content))


def dump_settings(builder):
    requests = [generated.trace.request._replace(where="") for generated in builder.classes.values()]
    return builder.base_scenario.model_dump(include={"lab", "target"}), requests


def to_config_dump(config):
    resources = config["static_resources"]
    with start_envoy(*resources["listeners"], clusters=resources["clusters"]) as proxy:
        return requests.get(f"{proxy.admin}/config_dump", timeout=30).json()


def to_rds_dump(config):
    listener = json.loads(json.dumps(config["static_resources"]["listeners"][0]))
    table = get_connection_manager(listener).pop("route_config") | {"name": "http.8080"}
    get_connection_manager(listener)["rds"] = {"route_config_name": "http.8080"}
    parts = [
        {"dynamic_listeners": [{"active_state": {"listener": listener}}]},
        {"dynamic_route_configs": [{"route_config": table}]},
    ]
    return {"configs": parts}


def to_config_map(config):
    return {"kind": "ConfigMap", "data": {"envoy.yaml": yaml.safe_dump(config)}}


@pytest.mark.parametrize("convert", [to_camel_case, to_config_dump, to_rds_dump, to_config_map])
def test_config_formats_are_equivalent(convert, load_config):
    original, other = ScenarioBuilder.load_files(RULES, DATA / "envoy.yaml"), load_config(convert(CONFIG), RULES)
    assert dump_settings(other) == dump_settings(original)
    assert {finding.cause for finding in other.warnings} == {finding.cause for finding in original.warnings}
    assert len(other.classes) == 4


def test_failure_settings_default_to_envoys(load_config):
    lab = load_config(
        build_listener([build_route("/", ALL)], (build_global_filter("edge", timeout=None),))
    ).base_scenario.lab
    assert (lab.timeout, lab.on_failure, lab.status_on_error) == (0.02, "open", 500)
    closed = {"failure_mode_deny_percent": ALWAYS, "status_on_error": {"code": "ServiceUnavailable"}}
    lab = load_config(
        build_listener([build_route("/", ALL)], (build_global_filter("edge", timeout={"nanos": 5 * 10**8}, **closed),))
    ).base_scenario.lab
    assert (lab.timeout, lab.on_failure, lab.status_on_error) == (0.5, "closed", 503)


def test_typed_struct_is_unwrapped_to_one_shared_bucket(load_config):
    config = build_local_override(token_bucket=build_bucket(4), **ON)[LOCAL]
    wrapped = {
        "@type": "type.googleapis.com/udpa.type.v1.TypedStruct",
        "type_url": config.pop("@type"),
        "value": config,
    }
    builder = load_config(
        build_listener(
            [build_route("/a"), build_route("/b"), build_route("/")], ({"name": LOCAL, "typed_config": wrapped},)
        )
    )
    assert [generated.purpose for generated in builder.classes.values()] == [
        "Exercises the local bucket of 4 on listener listener-1."
    ]
    assert builder.omissions == []


def test_response_settings_become_target_settings(load_config):
    assert load_config(build_limited_listener(build_route("/", ALL))).base_scenario.target == TargetSettings()
    bucket = build_local_override(token_bucket=build_bucket(1), status={"code": "Forbidden"}, **ON)
    settings = {"rate_limited_status": {"code": 503}, "disable_x_envoy_ratelimited_header": True, **HEADERS}
    routes = [build_route("/", ALL | {"x_ratelimit_option": "OFF"}, per_filter=bucket)]
    listener = build_listener(routes, (build_local_filter(), build_global_filter("edge", **settings)))
    get_connection_manager(listener)["http_filters"][-1]["typed_config"]["suppress_envoy_headers"] = True
    scenario = load_config(listener).base_scenario
    assert scenario.target == TargetSettings(
        rate_limited_status=503,
        local_rate_limited_status=403,
        disable_x_envoy_ratelimited_header=True,
        suppress_envoy_headers=True,
        enable_x_ratelimit_headers=True,
    )
    assert not capture_traffic(scenario).get_request("free", 0).descriptors[0].has_headers


def add_host_limits(listener):
    get_virtual_hosts(listener)[0]["rate_limits"] = [build_rate_limit(build_generic_key("host"))]
    return listener


def build_limited_listener(*routes, **settings):
    return build_listener(list(routes), (build_global_filter("edge", **settings),))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (build_limited_listener(build_route("/", ALL), failure_mode_deny=True), "rejected with 500"),
        (
            build_limited_listener(build_route("/", ALL), filter_enforced={"default_value": {}}),
            "rejects nothing, with filter_enforced at 0%",
        ),
        (
            build_limited_listener(
                build_direct_route(typed_per_filter_config=build_global_override(rate_limits=[ALL]))
            ),
            "never calls the limiter",
        ),
        (
            build_limited_listener(build_route("/", ALL, per_filter=build_global_override(rate_limits=[ALL]))),
            "these rate_limits are ignored",
        ),
        (
            build_limited_listener(
                build_route("/", per_filter=build_local_override(token_bucket=build_bucket(1), **ON))
            ),
            f"no item of http_filters is named {LOCAL}",
        ),
        (
            build_limited_listener(build_route("/"), build_route("/api", ALL)),
            "/ comes first and matches every request to /api",
        ),
        (add_host_limits(build_limited_listener(build_route("/", ALL))), "so the virtual host's do not apply"),
        (
            build_limited_listener(build_route("/", build_rate_limit({"remote_address": {}}))),
            "each client can choose its address",
        ),
        (build_listener([build_route("/", ALL)]), "no filter reads these rate_limits"),
        (
            {
                "static_resources": {
                    "listeners": [build_limited_listener(build_route("/", ALL))],
                    "clusters": [build_cluster("limiter", 1), build_cluster("echo", 1)],
                }
            },
            "HTTP/2",
        ),
    ],
)
def test_warning_has_location_cause_and_fix(config, cause, load_config):
    (finding,) = load_config(config).warnings
    assert cause in finding.cause
    assert re.fullmatch(r".*envoy\.json:\d+", finding.where)
    assert finding.fix


def build_filtered_listener(name, type_name, **fields):
    return build_listener(
        [build_route("/", ALL)], (build_filter(name, type_name, **fields), build_global_filter("edge"))
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            build_filtered_listener("custom", "acme.v1.Custom"),
            "this Envoy lacks envoy.extensions.filters.http.acme.v1.Custom",
        ),
        (
            build_filtered_listener(
                "custom", "wasm.v3.Wasm", config={"vm_config": {"code": {"local": {"filename": "/absent.wasm"}}}}
            ),
            "it reads a file, /absent.wasm",
        ),
        (build_filtered_listener("custom", "dynamic_forward_proxy.v3.FilterConfig"), "outside the lab"),
        (
            build_filtered_listener("custom", "lua.v3.Lua", inline_code='io.open("/var/log/lua", "w")'),
            "it calls io.open",
        ),
    ],
)
def test_filter_that_cannot_run_is_refused_by_name_and_can_be_dropped(config, cause, ratelab):
    output = ratelab("check", write_config("envoy.json", config))
    assert output.code == 2
    assert re.search(
        rf"envoy.json:\d+: the filter custom cannot run in the lab: .*{cause}.* --drop-filter custom", output.text
    )
    assert ratelab("check", "envoy.json", "--drop-filter", "custom").code == 0


def test_lua_file_beside_the_config_runs(ratelab):
    Path("plan.lua").write_text('function envoy_on_request(handle) handle:headers():replace("x-plan", "free") end')
    listener = build_filtered_listener("lua", "lua.v3.Lua", default_source_code={"filename": "/etc/envoy/plan.lua"})
    get_virtual_hosts(listener)[0]["routes"] = [
        build_route("/", build_rate_limit(build_header_action("x-plan", "plan")))
    ]
    scenario = write_config("scenario.yaml", {"envoy": write_config("envoy.json", listener)})
    assert "edge.plan_free" in ratelab("explain", scenario, "--path", "/").text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("timeout: 10s", "timeot: 10s", "no such field: 'timeot'"),
        ("timeout: 10s", "timeout: 10", "Duration"),
        ("route: {cluster: api}", "route: {cluster: apy}", "unknown cluster 'apy'"),
        ("max_tokens: 2,", "max_tokens: many,", "many"),
        ("fill_interval: 3600s", "fill_interval: 0.01s", "fill timer must be >= 50ms"),
        ("descriptor_key: plan", "descriptor_key: ''", "DescriptorKey: value length"),
        ("domain: shop", "domain: ''", "Domain"),
        ("/v[0-9]+/", "/(?!admin)/", "(?!"),
        ("      load_assignment:", "      load_asignment:", "no such field: 'load_asignment'"),
    ],
)
def test_check_rejects_what_envoy_rejects_at_its_line(old, new, cause, ratelab):
    text = (DATA / "envoy.yaml").read_text()
    Path("envoy.yaml").write_text(text.replace(old, new, 1))
    output = ratelab("check", "envoy.yaml")
    line = text[: text.index(old)].count("\n") + 1
    assert (output.code, f"envoy.yaml:{line}: " in output.text, cause in output.text) == (2, True, True), output.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"domain": "edge"}, "is not an Envoy config"),
        ({"kind": "EnvoyFilter", "spec": {"configPatches": [{}]}}, "/config_dump"),
        ({"http_filters": []}, "there is no listener in this file"),
        ({"filter_chains": "none"}, r"envoy.json:2: filter_chains holds text"),
        (to_rds_dump(CONFIG)["configs"][0], "the route table http.8080 is not in this file"),
    ],
)
def test_invalid_config_is_rejected_with_location(config, message, load_config):
    with pytest.raises(InputError, match=message):
        load_config(config)


def test_dump_beyond_the_size_of_a_rule_file_is_reduced_to_its_limited_listeners(load_config):
    dump = build_istio_dump()
    dump["configs"].append({"dynamic_endpoint_configs": ["x" * 1000] * 10_000})
    config = load_config(dump).envoy
    assert ([listener["name"] for listener in config.listeners], list(config.clusters)) == (
        ["virtualInbound"],
        ["echo", "limiter"],
    )


def test_dry_run_prints_the_diff_and_provisions_nothing(ratelab):
    output = ratelab("run", "--rules", *RULES, "--envoy", DATA / "envoy.yaml", "--dry-run")
    assert (output.code, list(Path().iterdir())) == (0, [])
    assert re.search(r"(?m)^\+ +internal_listener: \{\}", output.text)
    assert not re.search(r"(?m)^[-+].*(x-plan|max_tokens|failure_mode_deny)", output.text)
    assert "change: The echo API serves the cluster api." in output.text


def test_envoy_binary_runs_instead_of_the_bundled_one(ratelab, monkeypatch):
    monkeypatch.setenv(BINARY_VARIABLE, "")  # Restores it after the test.
    Path("envoy").write_text(f'#!/bin/sh\necho started >> {Path("starts").absolute()}\nexec {BINARY} "$@"')
    Path("envoy").chmod(0o755)
    assert ratelab("check", DATA / "envoy.yaml", "--envoy-binary", "envoy").code == 0
    assert Path("starts").read_text().split() == ["started"] * 2
    assert "--envoy-binary: absent is not an executable" in ratelab("check", *RULES, "--envoy-binary", "absent").text

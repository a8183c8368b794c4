"""`ratelab init` and `run --rules`: the derived scenario exceeds each limit."""

import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab import yaml_document
from ratelab.envoy.capture import capture_traffic
from ratelab.envoy_config.sources import find_envoy_config
from ratelab.importer.builder import ScenarioBuilder
from ratelab.importer.examples import generate_example
from ratelab.importer.project import write_project_files
from ratelab.scenario.loading import load_scenario
from support.command import TIMEOUT_FLAGS
from support.envoy import build_listener
from support.envoy_config import (
    ON,
    build_bucket,
    build_global_filter,
    build_header_action,
    build_local_filter,
    build_local_override,
    build_rate_limit,
    build_route,
    build_rule,
    write_config,
)

DATA = Path(__file__).with_name("data")
USER_FILES = [DATA / "rules.yaml", "--envoy", DATA / "envoy.yaml"]
ALLOWED = {"free": 3, "local-health": 4, "login-remote-address": 5, "api-key": 8}


def count_allowed(output):
    return {name: counts["allowed"] for name, counts in output.result["classes"].items()}


def test_run_rules_exceeds_each_limit_and_is_inconclusive_for_the_omitted_one(ratelab):
    output = ratelab(
        "run",
        "--rules",
        *USER_FILES,
        *TIMEOUT_FLAGS,
        "--set",
        "traffic.rate=65/s",
        "--set",
        "traffic.duration=1s",
        "--out",
        "run",
    )
    assert (output.code, count_allowed(output)) == (3, ALLOWED), output.text
    assert all(counts["limited"] for counts in output.result["classes"].values())
    assert "shop.plan_partner, 50000 per second. The limit is too high to reach" in output.text


def test_written_scenario_passes_on_the_source_envoys(ratelab, deployment):
    assert ratelab("init", *USER_FILES, "--out", "lab").code == 0
    limiter = deployment.start_limiter(yaml.safe_load((DATA / "rules.yaml").read_text()))
    (listener,) = yaml.safe_load((DATA / "envoy.yaml").read_text().replace("cluster: api", "cluster: echo"))[
        "static_resources"
    ]["listeners"]
    targets = [word for _ in "ab" for word in ("--target", deployment.start_envoy(listener, limiter.grpc_port).urls[0])]
    assert list(load_scenario("lab/scenario.yaml").left_out) == ["shop.plan_partner"]
    overrides = ["--set=traffic.requests=65", "--set=traffic.rate=", "--set=left_out="]
    output = ratelab("run", "lab/scenario.yaml", *targets, *overrides, "--out", "run")
    assert (output.code, count_allowed(output)) == (0, ALLOWED), output.text


def test_init_writes_a_valid_scenario_and_never_overwrites(ratelab):
    Path("inventory.ini").write_text("mine")
    assert ratelab("init").code == 0
    assert "no warnings" in ratelab("check", "scenario.yaml").text
    written = Path("scenario.yaml").read_text()
    assert (ratelab("init", *USER_FILES).code, Path("scenario.yaml").read_text()) == (2, written)
    assert Path("inventory.ini").read_text() == "mine"
    Path("scenario.yaml").write_text(re.sub(r"# (?=faults|- \{|expect|  p99|proxies|limiters)", "", written))
    assert load_scenario("scenario.yaml").faults[0].target == "redis"


def test_wrong_domain_is_preserved(ratelab):
    config = write_config(
        "envoy.json",
        build_listener(
            [build_route("/", build_rate_limit(build_header_action("x-plan", "plan")))], (build_global_filter("edge"),)
        ),
    )
    output = ratelab("init", DATA / "rules.yaml", "--envoy", config)
    assert "sends the domain edge, but the rules have shop" in output.text
    assert list(load_scenario("scenario.yaml").traffic.mix) == ["unmatched"]


def test_local_bucket_needs_no_rules_and_masks_a_higher_global_limit(ratelab):
    local = build_local_override(token_bucket=build_bucket(1), **ON)
    assert (
        ratelab(
            "init",
            "--envoy",
            write_config("local.json", build_listener([build_route(per_filter=local)], (build_local_filter(),))),
        ).code
        == 0
    )
    both = build_listener(
        [build_route("/", build_rate_limit(build_header_action("x-plan", "plan")), per_filter=local)],
        (build_local_filter(), build_global_filter("edge")),
    )
    assert (
        "Give its rule files as well" in ratelab("init", "--envoy", write_config("both.json", both), "--out", "a").text
    )
    rules = write_config("rules.yaml", {"domain": "edge", "descriptors": [build_rule("plan", "free", 50)]})
    assert (
        "A local bucket rejects its requests first" in ratelab("init", rules, "--envoy", "both.json", "--out", "b").text
    )


def test_sub_path_is_used_when_an_earlier_route_matches_the_prefix(ratelab):
    routes = [
        build_route() | {"match": {"path": "/"}},
        build_route("/", build_rate_limit(build_header_action("x-plan", "plan"))),
    ]
    ratelab(
        "init",
        DATA / "rules.yaml",
        "--envoy",
        write_config("envoy.json", build_listener(routes, (build_global_filter("shop"),))),
    )
    assert load_scenario("scenario.yaml").traffic.mix["free"].path == "/ratelab"


def test_traffic_is_spread_around_a_per_address_limit(ratelab):
    by_address = build_rate_limit({"remote_address": {}})
    config = build_listener(
        [build_route("/", by_address, build_rate_limit(build_header_action("x-user", "user")))],
        (build_global_filter("edge"),),
    )
    rules = {"domain": "edge", "descriptors": [build_rule("remote_address", "", 2), build_rule("user", "", 10)]}
    flags = [
        "--rules",
        write_config("rules.yaml", rules),
        "--envoy",
        write_config("envoy.json", config),
        "--out",
        "run",
    ]
    output = ratelab("run", *flags, *TIMEOUT_FLAGS, "--set", "traffic.rate=32/s", "--set", "traffic.duration=1s")
    assert (output.code, count_allowed(output)) == (0, {"remote-address": 2, "user": 10}), output.text


def list_traces(scenario):
    capture = capture_traffic(scenario)
    return [capture.trace_client(name, 0, scenario.ruleset) for name in scenario.traffic.mix]


def derive_scenario(descriptors, *routes, is_lab=True):
    documents = [
        {"domain": "edge", "descriptors": descriptors},
        build_listener(list(routes), (build_global_filter("edge"),)),
    ]
    rules, envoy = (yaml_document.parse_documents(json.dumps(document), "input.json") for document in documents)
    return ScenarioBuilder(rules, find_envoy_config(envoy, Path("input.json")), is_lab).build_scenario()


def test_each_class_has_an_isolated_route_and_its_own_clients():
    by_key = build_header_action("x-api-key", "api_key")
    by_plan = build_rate_limit(build_header_action("x-plan", "plan"), by_key)
    exempt = {"key": "api_key", "value": "partner-0123456789", "rate_limit": {"unlimited": True}}
    plans = [
        {"key": "plan", "value": "free", "descriptors": [build_rule("api_key", "", 60)]},
        {"key": "plan", "value": "pro", "descriptors": [build_rule("api_key", "", 600), exempt]},
    ]
    routes = build_route("/search", by_plan, build_rate_limit(by_key)), build_route("/", by_plan)
    scenario = derive_scenario([*plans, build_rule("api_key", "", 20)], *routes)
    classes = scenario.traffic.mix.values()
    labels = [[match.rule.label for match in trace.matches] for trace in list_traces(scenario)]
    assert sorted(labels) == sorted([rule.label] for rule in scenario.ruleset.rules)
    keys = [value.headers["x-api-key"] for value in classes]
    assert (len(set(keys)), sum("{run}" in key for key in keys), scenario.left_out) == (4, 3, {})
    assert "0123456789" not in " ".join(scenario.traffic.mix)


def test_limit_that_another_always_masks_is_seeded_in_a_lab_and_left_out_for_a_target():
    limits = [build_rate_limit(build_header_action("x-user", key)) for key in ("low", "high")]
    sources = [build_rule("low", "", 2), build_rule("high", "", 50)], build_route("/", *limits)
    assert derive_scenario(*sources).traffic.mix["high"].seed == {"edge.high": 49}
    assert derive_scenario(*sources, is_lab=False).left_out == {"edge.high": "edge.low rejects its requests first"}


def test_init_does_not_write_through_a_dangling_link(ratelab):
    Path("scenario.yaml").symlink_to("elsewhere")
    assert (ratelab("init").code, Path("elsewhere").exists()) == (2, False)


def test_many_rules_give_a_bounded_load(ratelab):
    rules = {"domain": "edge", "descriptors": [build_rule("user", f"u{number}", 5) for number in range(300)]}
    output = ratelab("init", write_config("rules.yaml", rules))
    assert (len(load_scenario("scenario.yaml").traffic.mix), "180 more" in output.text) == (100, True)
    assert len(load_scenario("scenario.yaml").left_out) == 200


VALUES = st.sampled_from(
    ["a", "A", "a b", "yes", "010", "~", "x: y", "#", "a*", "*é", "/a/*/b", "{x}", "-", "a\u2028b"]
)
LEAVES = st.builds(build_rule, VALUES.filter(lambda key: "*" not in key), VALUES | st.just(""), st.integers(0, 9))
TREES = st.recursive(
    LEAVES,
    lambda inner: st.builds(lambda parent, child: parent | {"descriptors": [child]}, LEAVES, inner),
    max_leaves=3,
)


@settings(max_examples=12)
@given(st.lists(TREES, min_size=1, max_size=3, unique_by=lambda node: node["key"]), VALUES)
def test_written_scenario_matches_every_rule(tmp_path_factory, descriptors, domain):
    builder = ScenarioBuilder(
        yaml_document.parse_documents(json.dumps({"domain": domain, "descriptors": descriptors}), "rules.yaml")
    )
    scenario = load_scenario(write_project_files(builder, [], tmp_path_factory.mktemp("init"))[0])
    traces = list_traces(scenario)
    assert {match.rule for trace in traces for match, _ in trace.increments} == set(scenario.ruleset.rules)


@pytest.mark.parametrize(
    "regex",
    [
        r"^/api/v\d+/.*$",
        r"/(a|b(c|d))/[^/]+/x",
        r"(?i)/Files/[a-f0-9]{8}\.json",
        r"/u/(?:me|[0-9]{1,3})(/.*)?",
        "GET|POST",
    ],
)
def test_example_matches_simple_regex(regex):
    assert re.fullmatch(regex, generate_example(regex, "filler"))

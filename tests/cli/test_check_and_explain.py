import re
from pathlib import Path

import pytest
import yaml

from ratelab.scenario.loading import list_bundled_scenarios
from support.envoy import build_listener
from support.envoy_config import (
    build_generic_key,
    build_global_filter,
    build_header_action,
    build_rate_limit,
    build_route,
    build_rule,
    write_config,
)

DATA = Path(__file__).parents[1] / "importer/data"
RULES = {"domain": "edge", "descriptors": [build_rule("plan", "free", 3), build_rule("user", "", 5)]}
PLAN = build_rate_limit(build_header_action("x-plan", "plan"))


def test_bundled_scenarios_have_only_intended_warnings(ratelab):
    result = ratelab("check", *list_bundled_scenarios())
    assert result.code == 0
    assert all(
        "exceeds the filter's timeout" in line for line in result.text.splitlines() if line.startswith("warning")
    )


def test_check_reports_every_file(ratelab):
    Path("bad.yaml").write_text("domain: other\ndescriptors:\n  - key: a\n    rate_limit: {unit: fortnight}\n")
    result = ratelab("check", "bad.yaml", "absent.yaml", write_config("good.yaml", RULES))
    assert result.code == 2
    assert re.findall(r"(?m)^(\w+): (\S+):", result.text) == [
        ("read", "good.yaml"),
        ("error", "bad.yaml:4"),
        ("error", "absent.yaml"),
    ]


def test_rule_files_are_checked_together(ratelab):
    Path("config").mkdir()
    write_config("config/a.yaml", RULES)
    Path("config/a.yaml.bak").write_text("{")
    assert ratelab("check", "config").code == 0
    assert "the domain edge is already defined" in ratelab("check", "config", write_config("b.yaml", RULES)).text


def test_manifest_with_rules_and_envoy_config(ratelab):
    texts = {name: (DATA / name).read_text() for name in ("rules.yaml", "envoy.yaml")}
    texts["envoy.yaml"] = texts["envoy.yaml"].replace("descriptor_key: plan", "descriptor_key: tier")
    indented = {name: re.sub("(?m)^(?=.)", "    ", text) for name, text in texts.items()}
    manifest = "".join(f"---\nkind: ConfigMap\ndata:\n  {name}: |\n{text}" for name, text in indented.items())
    Path("all.yaml").write_text(manifest)
    line = next(number for number, text in enumerate(manifest.splitlines(), 1) if "tier" in text)
    result = ratelab("check", "all.yaml")
    assert f"all.yaml:{line}: the descriptor (tier) matches no rule" in result.text
    assert "all.yaml:7: no route can reach shop.plan_free" in result.text


def test_strict_fails_on_warnings(ratelab):
    exact = write_config("exact.yaml", RULES | {"descriptors": [build_rule("path", "/api/", 1)]})
    assert ratelab("check", "--strict", write_config("good.yaml", RULES)).code == 0
    assert [ratelab("check", exact, *flags).code for flags in ([], ["--strict"])] == [0, 1]


def test_config_dump_findings_are_not_duplicated(ratelab):
    never = {"failure_mode_deny": True, "failure_mode_deny_percent": {"default_value": {"numerator": 0}}}
    static = build_listener([build_route("/", PLAN)], (build_global_filter("edge", **never),))
    dump = {"configs": [{"bootstrap": {"listeners": [static]}}, {"static_listeners": [{"listener": static}]}]}
    text = ratelab("check", write_config("dump.json", dump)).text
    assert (text.count("overrides failure_mode_deny"), "Also at" in text) == (1, False)


def test_check_reports_bundled_only_features(ratelab):
    sliding = {"key": "a", "rate_limit": {"algorithm": "sliding_log", "unit": "minute", "requests_per_unit": 1}}
    rules = ratelab("check", write_config("rules.yaml", {"domain": "edge", "descriptors": [sliding]}))
    assert (rules.code, "algorithm: sliding_log needs the bundled engine" in rules.text) == (0, True)
    assert (
        "memory store needs the bundled"
        in ratelab("check", write_config("s.yaml", {"variants": {"a": {"lab.store": "memory"}}})).text
    )
    assert "bundled" not in ratelab("check", DATA / "rules.yaml").text


def test_check_covers_all_variants(ratelab):
    by_user = [{"prefix": "/", "rate_limits": [build_rate_limit(build_header_action("x-plan", "user"))]}]
    scenario = {"rules": RULES, "routes": [{"prefix": "/", "rate_limits": [PLAN]}], "traffic": {"requests": 1}}
    assert "no route can reach edge.user" in ratelab("check", write_config("s.yaml", scenario)).text
    assert (
        "can reach"
        not in ratelab(
            "check", write_config("s.yaml", scenario | {"variants": {"a": {}, "b": {"routes": by_user}}})
        ).text
    )
    assert (
        ratelab("check", write_config("s.yaml", scenario | {"variants": {"a": {}, "b": {"lab.proxies": 0}}})).code == 2
    )


@pytest.mark.parametrize(
    ("descriptors", "actions", "warning"),
    [
        (
            [build_rule("generic_key", "a", 1), {"key": "generic_key", "descriptors": [build_rule("user", "", 1)]}],
            [build_generic_key("a"), build_header_action("u", "user")],
            "Depths must be equal",
        ),
        (
            [{"key": "plan", "value": "free", "descriptors": [build_rule("user", "", 1)]}],
            [build_header_action("p", "plan")],
            "need an entry for user",
        ),
        ([build_rule("generic_key", "a*", 1)], [build_generic_key("b")], "does not list the value b"),
        (
            [build_rule("path", "", 1)],
            [build_header_action(":path", "path")],
            "each query string has its own counter",
        ),
    ],
)
def test_check_matches_actions_against_rules(descriptors, actions, warning, ratelab):
    scenario = {
        "rules": RULES | {"descriptors": descriptors},
        "routes": [{"prefix": "/", "rate_limits": [build_rate_limit(*actions)]}],
    }
    assert warning in ratelab("check", write_config("s.yaml", scenario)).text


def test_explain_prints_the_limiters_redis_key(ratelab, deployment):
    deployment.start_limiter(RULES, CACHE_KEY_PREFIX="prod:").send_requests(1, plan="free")
    result = ratelab(
        "explain", write_config("s.yaml", {"rules": RULES}), "--set", "lab.key_prefix='prod:'", "-H", "X-Plan: free"
    )
    assert "(plan=free) in the domain edge" in result.text
    assert "edge.plan_free: 3 per day" in result.text
    assert re.findall(r"Redis key +(\S+)", result.text) == deployment.redis.client.keys()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "local: GET /local"),
        (["--path", "/local/x"], "2 in each proxy, refilled by 2 per 60s"),
        (["--path", "/"], "the request has no x-plan header"),
        (["-H", "x-plan: Free"], "Did you mean free?"),
        (["-H", "x-plan: free-trial"], "plan=free is exact, and misses free-trial"),
        (["--set", "routes=[{path: /a}]", "--path", "/b"], "no route matches"),
        (["--set", "routes=[{path: /a}]", "--path", "/a"], "the route has no limit"),
        (["--set", "routes=[{prefix: /, hosts: [a.example]}]", "--path", "/"], "as in -H 'Host: a.example'"),
        (["--path", "no-slash"], "--path: 'no-slash' is not a path"),
    ],
)
def test_explain_reports_why_no_limit_applies(arguments, expected, ratelab):
    assert expected in ratelab("explain", *arguments).text


def test_explain_shows_a_replaced_rule(ratelab):
    rules = yaml.safe_load("""
        domain: edge
        descriptors:
          - {key: plan, rate_limit: {name: all, unit: day, requests_per_unit: 1}}
          - {key: user, rate_limit: {unlimited: true, replaces: [{name: all}]}}""")
    scenario = {
        "rules": rules,
        "routes": [{"prefix": "/", "rate_limits": [PLAN, build_rate_limit(build_header_action("x-plan", "user"))]}],
    }
    result = ratelab("explain", write_config("s.yaml", scenario), "-H", "x-plan: a")
    assert "edge.plan matches, but another rule of this request replaces it" in result.text
    assert "edge.user: unlimited" in result.text

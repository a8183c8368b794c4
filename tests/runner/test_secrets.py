"""A run directory contains no secret, and its scenario still yields the scrubbed Redis keys."""

import json

import polars as pl
import pytest

from ratelab.envoy.capture import capture_traffic
from ratelab.errors import InputError
from ratelab.runner.secrets import SecretRedactor
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.loading import parse_scenario
from support.command import TIMEOUT_FLAGS, read_result, run_ratelab
from support.envoy_config import build_header_action, build_rate_limit, build_rule, write_config

SECRET = "sk-live.0123456789"
BY_HEADER = build_rate_limit(build_header_action("x-api-key", "key"))
BY_QUERY = build_rate_limit({"query_parameters": {"query_parameter_name": "token", "descriptor_key": "key"}})
BY_PATH = build_rate_limit(build_header_action(":path", "path"))


def build_document(*classes, rule_value="", match=None, **sections):
    return {
        "rules": {"domain": "edge", "descriptors": [build_rule("key", rule_value, 7), build_rule("path", "", 500)]},
        "routes": [{"prefix": "/", "rate_limits": [BY_HEADER, BY_QUERY, BY_PATH], **(match or {})}],
        "traffic": {"requests": 1, "mix": {f"c{index}": value for index, value in enumerate(classes)}},
        **sections,
    }


def build_scenario(*classes, **options):
    return parse_scenario(json.dumps(build_document(*classes, **options)), "s.yaml")


def build_class(api_key, **settings):
    return {"headers": {"x-api-key": api_key}, **settings}


def build_match(**string_match):
    return {"headers": [{"name": "x-api-key", "string_match": string_match}]}


def list_redis_keys(scenario, capture):
    clients = ((name, client) for name, value in scenario.traffic.mix.items() for client in range(value.clients))
    traces = (capture.trace_client(name, client, scenario.ruleset) for name, client in clients)
    return [f"{match.key_stem}1799020800" for trace in traces for match, _ in trace.increments]


def redact_and_verify(scenario):
    """Assert that redaction preserves the Redis keys and their equality. Returns the stored text."""
    redactor, capture = SecretRedactor(scenario), capture_traffic(scenario)
    stored, stored_capture = parse_scenario(redactor.scenario_text, "stored"), redactor.scrub_capture(capture)
    real_keys, stored_keys = list_redis_keys(scenario, capture), list_redis_keys(stored, stored_capture)
    assert list(map(redactor.scrub, real_keys)) == stored_keys
    assert len(set(stored_keys)) == len(set(real_keys)) > 1
    return redactor.scenario_text + stored_capture.dump_json()


@pytest.mark.parametrize("header", [SECRET, {"env": "KEY"}, "{env: KEY}"])
@pytest.mark.parametrize(
    ("rule_value", "match"),
    [
        ("", None),
        (SECRET, None),
        ("sk-*", None),
        (SECRET, build_match(prefix="sk-")),
        ("", build_match(exact=SECRET)),
        ("", build_match(safe_regex={"regex": "sk-.+"})),
    ],
)
def test_stand_in_matches_the_same_route_and_rule(header, rule_value, match, monkeypatch):
    monkeypatch.setenv("KEY", SECRET + "\n")
    scenario = build_scenario(build_class(header), rule_value=rule_value, match=match)
    assert "0123456789" not in redact_and_verify(scenario)


@pytest.mark.parametrize("secret", ["zq9", "zq9+a/b c&'=0123"])
def test_one_secret_has_one_stand_in_in_every_position(secret, monkeypatch):
    monkeypatch.setenv("KEY", secret)
    encoded = secret.translate({ord(character): f"%{ord(character):02x}" for character in "+/ &'="})
    classes = [
        build_class(secret, body=json.dumps({"user": "ann", "password": secret})),
        build_class("Bearer {env: KEY}", body={"env": "KEY"}),
        build_class(f"Bearer {secret}", body=f"user=ann&client_secret={encoded}"),
        {"path": "/users/{env: KEY}/items?token={env: KEY}"},
        {"path": f"/items?page=2&token={encoded}"},
    ]
    text = redact_and_verify(build_scenario(*classes))
    assert ("zq9" in text, "page=2" in text, "user=ann" in text) == (False, True, True)


def test_variables_are_sent_in_path_header_and_body(monkeypatch):
    monkeypatch.setenv("KEY", "a b/c")
    scenario = build_scenario(build_class("Bearer {env: KEY}", path="/x?token={env: KEY}", body='{"k": "{env: KEY}"}'))
    request = build_load_plan(scenario.traffic, ["http://proxy"]).templates[0].build_renderer("proxy")(0, 0)
    assert request.startswith(b"GET /x?token=a%20b%2Fc HTTP/1.1\r\n")
    assert b"x-api-key: Bearer a b/c\r\n" in request
    assert request.endswith(b'\r\n\r\n{"k": "a b/c"}')


@pytest.mark.parametrize(
    ("template", "literal", "is_generated"),
    [
        ("key-{client}", "key-0", True),
        ("key-{client}", "key-77", False),
        ("customer-1{client}", "customer-114", True),
        ("big-customer-{client}", "customer-3", True),
        ("customer-{client}", "customer-15", False),
        ("from-{address}", "from-100.64.0.2", True),
    ],
)
def test_literal_stays_equal_to_a_generated_value(template, literal, is_generated):
    text = redact_and_verify(build_scenario(build_class(template, clients=15), build_class(literal)))
    assert (template in text, literal in text) == (True, is_generated)


def test_a_thousand_secrets_keep_distinct_stand_ins():
    scenario = build_scenario(*(build_class(f"customer-key-{index}") for index in range(1000)))
    assert "customer-key" not in redact_and_verify(scenario)


@pytest.mark.parametrize("value", ["1", "7", "day", "per", "edge", "key"])
def test_short_secret_is_replaced_only_in_context(value):
    scenario = build_scenario(build_class(value))
    redact_and_verify(scenario)
    redactor = SecretRedactor(scenario)
    unrelated = "ratelab run --target http://127.0.0.1:7 --set rules.domain=edge requests_per_unit: 7 unit: day"
    assert redactor.scrub(unrelated) == unrelated
    assert f"={value} " not in redactor.scrub(f"--set traffic.mix.me.headers.X-Api-Key={value} ")


def test_each_run_has_its_own_hash_key():
    assert len({SecretRedactor(build_scenario(build_class(SECRET))).scrub(SECRET) for _ in range(2)}) == 2


def test_secret_without_a_matching_stand_in_is_rejected_and_not_shown():
    document = build_document(build_class(SECRET), rule_value="sk-*")
    document["rules"]["descriptors"].append(build_rule("suffix", "*789", 1))
    document["routes"][0]["rate_limits"].append(build_rate_limit(build_header_action("x-api-key", "suffix")))
    with pytest.raises(InputError, match=r"traffic\.mix\.c0: no hash") as error:
        SecretRedactor(parse_scenario(json.dumps(document), "s.yaml"))
    assert "0123456789" not in str(error.value)


def test_no_file_of_a_run_contains_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "zq9-environment")
    document = build_document(
        build_class("zq9-header", method="POST", body='{"api_key": "zq9-json"}'),
        {"path": "/users/{env: KEY}?token=zq9-query"},
        build_class("key-{client}", clients=2),
        build_class("key-0"),
        variants={"a": {"traffic.mix.c0.headers.cookie": "zq9", "traffic.mix.c3.path": "/?sig=zq9-variant"}},
    )
    document["rules"]["descriptors"].append(build_rule("key", "zq9-rule-value", 9))
    document["activate"] = {
        "at": "500ms",
        "rules": json.loads(json.dumps(document["rules"]).replace("rule-value", "activated")),
    }
    document["traffic"] |= {"requests": 160, "rate": "50/s"}
    document["left_out"] = {"edge.key_zq9-rule-value": "no traffic"}
    scenario, out = write_config(tmp_path / "s.yaml", document), tmp_path / "run"
    process = run_ratelab(
        "run", scenario, *TIMEOUT_FLAGS, "--set=traffic.mix.c2.body=password=zq9-command", "--out", out
    )
    assert (out / "a/result.json").exists(), process.stderr
    result = read_result(out / "a")
    verdicts = {check["name"]: check["verdict"] for check in result["checks"]}
    assert (verdicts["books_balance"], result["totals"]["allowed"]) == ("pass", 4 * 7)
    contents = {
        path: pl.read_parquet(path).write_json().encode() if path.suffix == ".parquet" else path.read_bytes()
        for path in out.rglob("*")
        if path.is_file()
    }
    assert [str(path.relative_to(out)) for path, content in contents.items() if b"zq9" in content] == []

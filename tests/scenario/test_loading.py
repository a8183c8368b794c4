import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ratelab.errors import InputError
from ratelab.scenario import loading

ALL_VARIANTS = [
    (name, variant)
    for name in loading.list_bundled_scenarios()
    for variant in loading.load_scenario(name).variants or [None]
]


@pytest.mark.parametrize(("name", "variant"), ALL_VARIANTS)
def test_resolved_scenario_round_trips(name, variant):
    resolved = loading.load_scenario(name, variant=variant).dump_resolved()
    assert loading.parse_scenario(resolved, "copy").dump_resolved() == resolved


def test_schema_accepts_bundled_scenarios_and_rejects_invalid_ones():
    validator = jsonschema.Draft202012Validator(loading.build_schema())
    for path in loading.list_bundled_scenarios().values():
        validator.validate(yaml.safe_load(path.read_text()))
    too_many_variants = {"variants": {f"v{index}": {} for index in range(101)}}
    for invalid in {"lab": {"proxys": 2}}, {"lab": {"proxies": 51}}, {"traffic": {"workers": 65}}, too_many_variants:
        assert not validator.is_valid(invalid)


def test_every_section_has_a_default():
    scenario = loading.parse_scenario("description: nothing else", "bare.yaml")
    assert (scenario.name, scenario.traffic.total, scenario.domain, scenario.faults) == ("bare", 12_000, "edge", [])
    assert loading.parse_scenario("traffic: {requests: 30}", "few").traffic.rate is None


@pytest.mark.parametrize("text", ["1500/s", "1,500/s", "1_500 / s", "1.5k/s", "90000/MIN", "1500/second"])
def test_rate_formats(text):
    assert loading.load_scenario(overrides=[f"traffic.rate={text}"]).traffic.rate == 1500


def test_overrides_apply_to_lists_defaults_and_variants():
    overrides = ["faults.0.at=1s", "traffic.requests=5000", "lab.on_failure=Closed", "expect="]
    scenario = loading.load_scenario(overrides=overrides)
    assert (scenario.faults[0].at, scenario.traffic.total, scenario.lab.on_failure) == (1, 5000, "closed")
    assert not scenario.expect.classes
    assert loading.load_scenario("scale-out", ["lab.proxies=4"], "10-proxies").lab.proxies == 4
    assert list(loading.parse_scenario("name: x", "x", ["traffic.mix.pro.weight=9"]).traffic.mix) == [
        "free",
        "pro",
        "local",
    ]


def test_an_override_changes_one_use_of_an_alias():
    scenario = loading.load_scenario("shadow-rollout", ["rules.descriptors.0.rate_limit.requests_per_unit=7"])
    assert [source.ruleset.rules[0].windows[0].limit for source in (scenario, scenario.activate)] == [7, 100]


def test_rule_path_is_relative_and_rules_are_inlined(tmp_path):
    (tmp_path / "rules.yaml").write_text("domain: shop\ndescriptors:\n- {key: code, value: 010}\n")
    (tmp_path / "mine.yaml").write_bytes("\ufeffrules: rules.yaml\r\n".encode())
    assert "value: 010" in loading.load_scenario(tmp_path / "mine.yaml").dump_resolved()


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"]), max_size=20)
    | st.sampled_from(["yes", "010", "1e3", "null", "~", "1_0", "0o7", "{{ x }}"])
)
def test_header_value_round_trips(value):
    text = yaml.safe_dump({"traffic": {"mix": {"a": {"headers": {"X-Any": value}}}}}, default_style='"')
    stored = loading.parse_scenario(loading.parse_scenario(text, "a").dump_resolved(), "b")
    assert stored.traffic.mix["a"].headers == {"x-any": value.strip(" ")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one YAML mapping"),
        ("lab:\n  Proxies: 2", "s.yaml:2: unknown key Proxies. Did you mean proxies?"),
        ("lab:\n  proxies: 0", "s.yaml:2: lab.proxies: should be greater than or equal to 1, not 0"),
        ("lab:\n  proxies:2", "s.yaml:2: lab: should be a mapping"),
        ("lab: {status_on_error: 499}", "499 is not in Envoy's StatusCode type"),
        ("lab: {timeout: 250}", "is not a duration"),
        ("traffic:\n\n  rate: 1000", "s.yaml:3: traffic.rate: 1000 is not a rate; expected a count per time unit"),
        ("traffic: {duration: 1s, requests: 3}", "exactly one of duration and requests"),
        ('traffic: {mix: {a: {headers: {x: "1\\r\\nevil: 2"}}}}', "cannot hold a line break"),
        ("traffic: {mix: {a: {path: /a b}}}", "is not a path"),
        ("faults: [{slow: redis}]", "slow needs by"),
        ("routes:\n- {prefix: /, rate_limits: [remote_address]}", "should be a mapping"),
        (
            "rules:\n  domain: a\n  descriptors:\n  - {key: k, rate_limit: {unit: days, requests_per_unit: 1}}",
            "s.yaml:4: ",
        ),
        ("expect: {allowed: {min: 3, max: 2}}", "min is above max"),
        ("variants: {../up: {}}", "variants"),
    ],
)
def test_parse_error_has_location_and_cause(text, message):
    with pytest.raises(InputError) as error:
        loading.parse_scenario(text, "s.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize("override", ["fault=", "lab.proxys=", "lab.redis.replica="])
def test_removing_an_unknown_key_is_an_error(override):
    with pytest.raises(InputError, match="unknown key"):
        loading.load_scenario(overrides=[override])


def test_variants_do_not_change_each_other():
    scenario = loading.parse_scenario("traffic: {seed: 2}\nvariants: {a: {traffic.requests: 5}, b: {}}", "s.yaml")
    assert [variant.traffic.total for variant in loading.build_variants(scenario).values()] == [5, 12_000]

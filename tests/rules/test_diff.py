"""`ratelab rules diff`, and the editing of limits in place."""

import json
from argparse import Namespace

import pytest

from ratelab.cli.rule_diff import run_diff
from ratelab.errors import InputError
from ratelab.preview.suggest import scale_rule
from ratelab.rules.diff import diff_rules
from ratelab.rules.editing import rewrite_limits
from ratelab.scenario.candidate import read_candidate

RULES = """\
domain: api
descriptors:
  - {key: user, rate_limit: {unit: minute, requests_per_unit: 60}}
  - {key: user, value: vip, rate_limit: {unit: minute, requests_per_unit: 600}}
  - {key: path, value: "/a*", rate_limit: {unit: hour, requests_per_unit: 5}}
"""


@pytest.fixture
def write_rules(tmp_path):
    def write_file(text, name="rules.yaml"):
        (path := tmp_path / name).write_bytes(text.encode())
        return path

    return write_file


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("domain: api", "domain: api # a comment", []),
        ("60}", "6}", [("api.user", "tightened")]),
        ("minute, requests_per_unit: 60}", "second, requests_per_unit: 60}", [("api.user", "loosened")]),
        ("minute, requests_per_unit: 60}", "second, requests_per_unit: 1}", [("api.user", "tightened")]),
        ("60}", "60, algorithm: sliding_log}", [("api.user", "changed")]),
        ("60}", "60, algorithm: token_bucket, burst: 90}", [("api.user", "loosened")]),
        ("60}", "30}, shadow_mode: true", [("api.user", "no longer enforced")]),
        ("unit: minute, requests_per_unit: 60}", "unlimited: true}", [("api.user", "no longer enforced")]),
        ("key: path", "key: route", [("api.route_/a*", "added"), ("api.path_/a*", "removed")]),
        ("value: vip", "value: ceo", [("api.user_ceo", "loosened"), ("api.user_vip", "tightened")]),
        ('"/a*"', '"/a*", share_threshold: true', [("api.path_/a*", "changed")]),
        ("5}", "5, replaces: [{name: other}]}", [("api.path_/a*", "changed")]),
    ],
)
def test_changes_are_classified(write_rules, old, new, expected):
    rulesets = (read_candidate([write_rules(text)]).ruleset for text in (RULES, RULES.replace(old, new)))
    assert [(change.rule.label, change.kind) for change in diff_rules(*rulesets)] == expected


def test_each_output_format_warns_that_shadow_mode_lifts_a_limit(write_rules, capsys):
    new_rules = RULES.replace("60}", "30}, shadow_mode: true").replace("5}", "4}")

    def print_diff(output_format):
        run_diff(Namespace(old=write_rules(RULES, "old.yaml"), new=write_rules(new_rules), format=output_format))
        return "".join(capsys.readouterr())

    outputs = text, markdown, document = list(map(print_diff, ["text", "markdown", "json"]))
    assert "no longer enforced  api.user: 60 per minute -> 30 per minute in shadow" in text
    assert r"| api.path\_/a\* | tightened | 5 per hour | 4 per hour |" in markdown
    assert [change["change"] for change in json.loads(document)["changes"]] == ["no longer enforced", "tightened"]
    assert all("lifts the enforced limit of 60" in output for output in outputs)


def rewrite_file(path, *limits):
    source = read_candidate([path])
    return rewrite_limits(source.rules, list(map(scale_rule, source.ruleset.rules, limits)))[path].decode()


def test_editing_keeps_everything_but_the_numbers(write_rules):
    template = (
        "\ufeff# requests_per_unit: 1\r\ndomain: api\r\ndescriptors:\r\n"
        "- {{key: a, rate_limit: &shared {{unit: day, requests_per_unit: {}}}}} # requests_per_unit: 2\r\n"
        "- {{key: b, rate_limit: *shared}}\r\n"
        "- {{key: c, rate_limit: {{burst: {}, unit: day, requests_per_unit: {}, algorithm: token_bucket}}}}\r\n"
    )
    assert rewrite_file(write_rules(template.format(9, 20, 10)), 30, 4, 3) == template.format(30, 6, 3)


def test_editing_reaches_into_a_config_map(write_rules):
    manifest = "kind: ConfigMap\ndata:\n  api.yaml: |\n" + "".join(f"    {line}\n" for line in RULES.splitlines())
    assert rewrite_file(write_rules(manifest), 7, 600, 5) == manifest.replace("60}", "7}")


def test_a_number_on_its_own_line_is_refused(write_rules):
    with pytest.raises(InputError, match=r"rules\.yaml:4: this limit cannot be edited"):
        rewrite_file(write_rules(RULES.replace(" 60}", "\n     60}")), 7, 600, 5)

"""How `ratelab check` refuses a file, accepts a warning and formats its result."""

import json
import re
from pathlib import Path
from typing import get_args

import pytest

from ratelab.cli import main
from ratelab.rules.findings import WarningId
from support.envoy import build_listener, build_typed_config
from support.envoy_config import build_bucket, build_generic_key, build_rate_limit, build_route, write_config

RULES = """domain: edge
descriptors:
  {above}
  - key: path  {beside}
    value: /api/
    rate_limit: {{unit: hour, requests_per_unit: 1}}
"""
NETWORK_FILTER = {"typed_config": build_typed_config("filters.network.ratelimit.v3.RateLimit", domain="edge")}
LOCAL_DESCRIPTOR = {"entries": [{"key": "generic_key"}], "token_bucket": build_bucket(1)}
DUPLICATE_DESCRIPTORS = {
    "prefix": "/",
    "token_bucket": build_bucket(9),
    "local_rate_limits": [build_rate_limit(build_generic_key("all"))],
    "descriptors": [LOCAL_DESCRIPTOR] * 2,
}


def write_rules(above="", beside="", line_end="\n"):
    Path("rules.yaml").write_text(RULES.format(above=above, beside=beside), newline=line_end)
    return "rules.yaml"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("apiVersion: gateway.envoyproxy.io/v1alpha1\nkind: BackendTrafficPolicy", "egctl config envoy-proxy all"),
        ("apiVersion: projectcontour.io/v1\nkind: HTTPProxy", "HTTPProxy is a resource of a control plane"),
        ("kind: List\nitems: [{apiVersion: networking.istio.io/v1alpha3, kind: EnvoyFilter}]", "istioctl proxy-config"),
        ("{{- if .Values.on }}\ndomain: edge\n{{- end }}", "input:1: is a Helm template"),
        ("descriptors: []\ndomain: {{ .Values.domain }}", "input:2: is a Helm template"),
        ("domain: edge\ndescriptors: [{key: a, burst_limit: 5}]", "algorithm: token_bucket and burst"),
        ("all: {children: {labs: {hosts: {lab1: }}}}", "is an Ansible inventory"),
        (build_listener([build_route()], [{"name": "envoy.rate_limit", "config": {}}]), "the v2 API"),
        ({"static_resources": {"listeners": [{"filter_chains": [{"filters": [NETWORK_FILTER]}]}]}}, "(TCP)"),
        ({"routes": [{"safe_regex": {"regex": "/(?!admin).*"}}]}, "use RE2's syntax"),
        ({"routes": [DUPLICATE_DESCRIPTORS]}, "is listed twice"),
    ],
)
def test_a_refusal_names_the_cause(ratelab, content, message):
    Path("input").write_text(content if isinstance(content, str) else json.dumps(content))
    output = ratelab("check", "input")
    assert (output.code, message in output.text) == (2, True), output.text


def test_a_top_level_name_is_accepted(ratelab):
    assert ratelab("check", "--strict", write_config("rules.yaml", {"name": "edge", "domain": "edge"})).code == 0


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("comments", "exit_code"),
    [
        ({"beside": "# ratelab: ignore exact-path"}, 0),
        ({"above": "#Ratelab:IGNORE bypass, Exact-Path (the index page only)"}, 0),
        ({"beside": "# ratelab: ignore bypass"}, 1),
        ({"above": "- {key: other}  # ratelab: ignore exact-path"}, 1),
    ],
)
def test_a_comment_accepts_its_own_warning(ratelab, comments, exit_code, line_end):
    assert ratelab("check", "--strict", write_rules(line_end=line_end, **comments)).code == exit_code


@pytest.mark.parametrize(("ids", "exit_code"), [("bypass,exact-path", 0), ("bypass", 1), ("exact-paht", 2)])
def test_ignore_accepts_known_ids(ratelab, ids, exit_code):
    assert ratelab("check", "--strict", "--ignore", ids, write_rules()).code == exit_code


def test_a_warning_is_printed_once_for_all_its_locations(ratelab):
    limit = {"unit": "month", "requests_per_unit": 1}
    rules = {"domain": "edge", "descriptors": [{"key": f"key{index}", "rate_limit": limit} for index in range(9)]}
    text = ratelab("check", write_config("rules.yaml", rules)).text
    assert re.search(r"Also at (rules.yaml:\d+,? ){3}and 5 more. \[month-length\]\nok: valid, with 1 warning", text)


def test_json_and_sarif_locate_warnings_and_errors(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--format", "json", write_rules(), "no file.yaml"]) == 2
    result = json.loads(capsys.readouterr().out)
    assert [(item["id"], item["file"], item["line"]) for item in result["errors"] + result["warnings"]] == [
        ("invalid-input", "no file.yaml", None),
        ("exact-path", "rules.yaml", 4),
    ]
    assert main(["check", "--format", "sarif", "rules.yaml", "no file.yaml"]) == 2
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert [(item["level"], item["locations"][0]["physicalLocation"]) for item in run["results"]] == [
        ("error", {"artifactLocation": {"uri": "no%20file.yaml"}}),
        ("warning", {"artifactLocation": {"uri": "rules.yaml"}, "region": {"startLine": 4}}),
    ]


def test_the_manual_lists_every_warning_id():
    page = (Path(__file__).parents[2] / "docs/reference/warnings.md").read_text()
    assert sorted(re.findall(r"(?m)^\| `([\w-]+)` \|", page)) == list(get_args(WarningId))

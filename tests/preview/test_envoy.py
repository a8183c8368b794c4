"""`ratelab rules preview --log --envoy`: the descriptors come from a real Envoy."""

import json
from pathlib import Path
from random import Random

import polars as pl

from ratelab.envoy.literal import capture_literals
from ratelab.envoy.logged_requests import RequestBuilder
from ratelab.envoy.session import CaptureSession
from ratelab.envoy.trace import Descriptor
from ratelab.envoy_config.sources import load_envoy_config
from ratelab.preview.decisions import Decider
from ratelab.preview.envoy_descriptors import EnvoyDescriptors
from ratelab.preview.matching import Descriptors, Policy
from ratelab.rules import RuleSet, parse_domain
from ratelab.yaml_document import parse_documents
from support.access_logs import write_log
from support.plans_config import CONFIG, LINE_FORMAT, RULES, write_setup

ARGUMENTS = ["rules", "preview", "--log", "access.log", "--rules", "rules.yaml", "--envoy", "envoy.yaml", "--json"]
# A rare value of a matcher, a query parameter, and a cost that is no copy of a field.
INDENT = " " * 30
MORE_LIMITS = f"""\
{INDENT}- actions:
{INDENT}    - header_value_match: {{descriptor_value: x, headers: [{{name: x-user, string_match: {{suffix: "99"}}}}]}}
{INDENT}    - query_parameters: {{query_parameter_name: team, descriptor_key: team}}
  clusters:
"""


def get_figures(rules):
    return [(rule["requests"], rule["limited_requests"], rule["limited_clients"]) for rule in rules]


def test_routes_and_a_changed_cost_apply_to_a_log_in_the_format_of_the_config(ratelab, tmp_path):
    write_setup(tmp_path, config=CONFIG.replace("number: 2", "number: 4"))
    Path("old.yaml").write_text(CONFIG)
    paths = ["/items/1"] * 5 + ["/search?q=1", "/a/../search"] * 2 + ["/health"] * 20
    write_log(tmp_path / "access.log", LINE_FORMAT, range(len(paths)), path=paths, plan="free")
    exit_code, output, errors = ratelab(*ARGUMENTS, "--current-envoy", "old.yaml")
    assert exit_code == 0, errors
    preview = json.loads(output)
    assert get_figures(preview["current"]["rules"]) == [(5, 2, 1), (4, 0, 0)]
    assert get_figures(preview["rules"]) == [(5, 2, 1), (4, 2, 1)]


def test_a_header_that_the_log_lacks_is_named(ratelab, tmp_path):
    write_setup(tmp_path)
    write_log(tmp_path / "access.log", "combined", range(9), path=["/items", "/search", "/health"] * 3)
    _, output, errors = ratelab(*ARGUMENTS)
    assert get_figures(json.loads(output)["rules"]) == [(None, None, None), (3, 0, 0)]
    assert "api.plan_free.user is not previewed: the log lacks the x-plan header" in errors


def test_inferred_descriptors_equal_a_capture_of_every_request(tmp_path):
    text = CONFIG.replace("  clusters:\n", MORE_LIMITS).replace("{number: 2}", '{format: "%REQ(x-tokens)%"}')
    config, random = load_envoy_config(write_setup(tmp_path, config=text)[1]), Random(1)
    rows = [
        {
            ":path": random.choice(["/items/{}", "/items?team=t{}", "/search/{}", "/health?{}"]).format(number),
            "remote-address": f"203.0.113.{random.randrange(250)}",
            "x-plan": random.choice(["free", "pro", None]),
            "x-user": f"{{env: HOME}}{number}",
            "x-tokens": "9" if number == 402 else random.choice("123"),
        }
        for number in range(800)
    ]
    rows.append(rows[0] | {":path": "/items/%2e%2e/search"})
    requests = pl.DataFrame(rows)
    source = EnvoyDescriptors(config, requests.columns)
    source.prepare_requests(list(requests.iter_slices(300)))
    inferred = {
        (row, position): (tuple(zip(dict(shape.entries), values, strict=True)), cost)
        for shape, frame in source.build_descriptors(requests.with_row_index("row"))
        for row, position, cost, *values in frame.rows()
    }
    with CaptureSession(config) as session:
        captured = capture_literals(session, list(map(RequestBuilder(config, requests.columns).build_request, rows)))
    expected = {
        (row, position): (descriptor.entries, descriptor.cost)
        for row, request in enumerate(captured)
        for position, descriptor in enumerate(request.descriptors)
    }
    assert inferred == expected
    assert {entries[-1][0] for entries, _ in expected.values()} == {"user", "team", "remote_address"}
    assert all(entries[-1][1].startswith("{env: HOME}") for entries, _ in expected.values() if entries[-1][0] == "user")


def test_a_limit_override_is_a_rule_of_its_own_and_a_rejection_skips_the_next_filter():
    ruleset = RuleSet([parse_domain(parse_documents(RULES, "rules")[0])])
    first = Descriptor("api", (("user", ""),), override=("minute", 2))
    second = Descriptor("api", (("remote_address", ""),), filter=1)

    def build_descriptors(requests):
        return [
            Descriptors(shape, requests.select("row", position=shape.filter, cost=1, value_0=pl.lit("a")))
            for shape in (first, second)
        ]

    decider = Decider(Policy(ruleset, build_descriptors, [first, second]), [])
    descriptors = decider.decide_descriptors(pl.DataFrame({"time": range(12)}))
    assert descriptors["filter"].sum() == 2
    assert decider.decide_requests(descriptors, 12).rows()[1:3] == [
        ("allowed", None),
        ("limited", "api.user (override: 2 per minute)"),
    ]

"""`ratelab rules preview --log` and `ratelab rules suggest`, on logs whose result can be counted by hand."""

import json
from pathlib import Path

import pytest

from support.access_logs import write_log
from support.browser import PHONE, has_horizontal_overflow, launch_chromium, open_page

RULES = """\
domain: api  # reviewed
descriptors:
  - key: remote_address
    rate_limit: {unit: minute, requests_per_unit: 3}
"""
USER_RULE = "  - {key: user, rate_limit: {unit: minute, requests_per_unit: 100}}\n"
SECONDS = [1, 2, 3, 4, 5, 61, 10, 11, 12, 13, 20, 21, 119]
ADDRESSES = ["203.0.113.1"] * 6 + ["203.0.113.2"] * 4 + ["203.0.113.3"] * 2 + ["203.0.113.4"]


@pytest.fixture
def run_rules(ratelab, tmp_path):
    """The peaks of the four addresses are 5, 4, 2 and 1 in a minute."""
    write_log(tmp_path / "access.log", "combined", SECONDS, address=ADDRESSES)

    def run_command(command, *flags, rules=RULES):
        (tmp_path / "rules.yaml").write_text(rules)
        return ratelab("rules", command, "--log", "access.log", "--rules", "rules.yaml", *flags)

    return run_command


def get_figures(rule):
    return rule["requests"], rule["limited_requests"], rule["limited_clients"]


def test_preview_says_how_many_when_and_who(run_rules):
    exit_code, output, _ = run_rules("preview", "--json", "--show-clients")
    (rule,) = json.loads(output)["rules"]
    assert (exit_code, get_figures(rule), rule["clients"], rule["limited_requests_bounds"]) == (
        0,
        (13, 3, 2),
        4,
        [3, 3],
    )
    assert (rule["first_limited"], rule["last_limited"]) == ("2026-01-01T00:00:04Z", "2026-01-01T00:00:13Z")
    assert rule["top_clients"][0] == {"client": "remote_address=203.0.113.1", "requests": 6, "limited_requests": 2}


def test_only_the_terminal_shows_client_values(run_rules):
    rules = RULES + "  - {key: remote_address, value: 203.0.113.3, rate_limit: {unit: hour, requests_per_unit: 1}}"
    assert "remote_address=203.0.113.1" in run_rules("preview", "--out", "private.html", rules=rules)[1]
    assert "203.0.113" not in Path("private.html").read_text()
    assert "203.0.113" not in run_rules("preview", "--json")[1]
    run_rules("preview", "--out", "private.html", "--show-clients")
    assert "203.0.113.1" in Path("private.html").read_text()


def test_current_rules_are_compared(run_rules):
    Path("old.yaml").write_text(RULES.replace("3}", "4}"))
    output = run_rules("preview", "--current", "old.yaml")[1]
    assert output.startswith("1 limit changes: 1 tightened.")
    assert "3 of 13 requests would have been rate limited, against 1 now: 2 newly, and 0 no longer." in output


def test_a_missing_header_is_never_an_all_clear(run_rules):
    exit_code, _, errors = run_rules("preview", rules=f"domain: api\ndescriptors:\n{USER_RULE}")
    assert (exit_code, "--field NAME=x-user" in errors) == (2, True)
    _, output, errors = run_rules("preview", "--json", rules=RULES + USER_RULE)
    assert get_figures(json.loads(output)["rules"][1]) == (None, None, None)
    assert "api.user is not previewed" in errors
    output = run_rules("preview", "--json", "--field", "user_agent=x-user", rules=RULES + USER_RULE)[1]
    assert get_figures(json.loads(output)["rules"][1]) == (13, 0, 0)


@pytest.mark.parametrize(
    ("old", "new", "caveat"),
    [
        ("minute, requests_per_unit: 3", "day, requests_per_unit: 20", "its window of 24.0 h is longer than the 119 s"),
        ("remote_address", "remote_address\n    value: 192.0.2.1", "no request met it"),
    ],
)
def test_a_rule_that_the_log_cannot_test_is_inconclusive(run_rules, old, new, caveat):
    _, output, errors = run_rules("preview", rules=RULES.replace(old, new))
    assert "Inconclusive: the log cannot fully test 1 rule." in output
    assert caveat in errors


@pytest.mark.parametrize(
    ("settings", "goal", "limit", "limited_clients"),
    [("", "25%", 4, 1), ("", "24.9%", 5, 0), ("", "2", 2, 2), (", algorithm: sliding_window", "0", 6, 0)],
)
def test_suggest_writes_the_lowest_limit_and_a_preview_confirms_it(run_rules, settings, goal, limit, limited_clients):
    def build_rules(count):
        return RULES.replace("3}", f"{count}{settings}}}")

    output = run_rules("suggest", "--max-limited-clients", goal, "--out", "new.yaml", "--json", rules=build_rules(3))[1]
    (suggested,) = json.loads(output)["rules"]
    assert Path("new.yaml").read_text() == build_rules(limit)
    confirmed, lower = (
        json.loads(run_rules("preview", "--json", rules=build_rules(count))[1])["rules"][0]
        for count in (limit, limit - 1)
    )
    assert get_figures(confirmed) == get_figures(suggested)
    assert confirmed["limited_clients"] == limited_clients <= suggested["allowed_clients"] < lower["limited_clients"]


def test_bad_flags_get_a_message_and_no_file_is_overwritten(run_rules):
    for flags, message in {
        ("--out", "rules.yaml"): "exists",
        ("--max-limited-clients", "0.1"): "is not a goal",
        ("--field", "user"): "is not NAME=HEADER",
    }.items():
        exit_code, _, errors = run_rules("suggest", *flags)
        assert (exit_code, message in errors, Path("rules.yaml").read_text()) == (2, True, RULES)


def test_the_report_draws_its_plots_and_shows_a_client_as_text(ratelab, tmp_path):
    write_log(tmp_path / "access.log", "contour", range(70), user=["<img src=x onerror=fail()>"] * 69 + ["bob"])
    Path("rules.yaml").write_text(f"domain: api\ndescriptors:\n{USER_RULE}")
    flags = ["--max-limited-clients", "1", "--show-clients", "--out", "out"]
    assert ratelab("rules", "suggest", "--log", "access.log", "--rules", "rules.yaml", *flags)[0] == 0
    with (
        launch_chromium() as browser,
        open_page(browser, (tmp_path / "out/report.html").as_uri(), viewport=PHONE) as page,
    ):
        assert (page.locator("canvas").count(), page.locator("img").count()) == (2, 0)
        assert "user=<img src=x onerror=fail()>" in page.inner_text("main")
        assert not has_horizontal_overflow(page)

import re
from pathlib import Path

import pytest

from support.sample_runs import DOUBLED_LIMIT, update_manifest, write_run

RELEASE_0_1_0_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<title>PASS: Comparison · ratelab</title>
<link rel="icon" href="data:,">
"""


def test_output_has_each_engine_command_date_and_differing_setting(ratelab):
    write_run(Path("runs/a/latest"), outages=[(2, 2.5)])
    write_run(Path("runs/b/latest"), "lab.timeout=1s", outages=[(2, 2.8)], deployed=DOUBLED_LIMIT)
    update_manifest(Path("runs/b/latest"), engine="upstream", command="ratelab run b.yaml")
    exit_code, output = ratelab("compare", "runs/a/latest", Path("runs/b/latest").absolute())
    assert exit_code == 1
    assert re.search(r"a/latest +pass +bundled +1 of 1 +30 +10 +5 +15 +5 ", output)
    assert re.search(r"b/latest +fail +upstream +0 of 1 +30 +20 +8 +2 +18 ", output)
    settings = "engine=upstream, lab.timeout=1s and faults.0.for=0.8s"
    assert f"ratelab run b.yaml (2027-01-15 08:00 UTC). Differing settings: {settings}." in " ".join(output.split())
    assert "--ratelimit" not in output
    assert all(text in Path("comparison.html").read_text() for text in (settings, "run b.yaml", "2027-01-15 08:00"))


def test_hashed_secrets_are_not_a_difference(ratelab):
    for name in "ab":
        write_run(Path(name), f"traffic.mix.users.headers.x-user=h{name * 16}")
    assert ratelab("compare", "a", "b").text.count("Differing settings: none.") == 2


@pytest.mark.parametrize("content", ["rules: {}\n", "", "<!doctype html>\n<title>My notes on ratelab</title>"])
def test_file_without_the_marker_is_kept(ratelab, runs, content):
    Path("keep.yaml").write_text(content)
    exit_code, output = ratelab("compare", runs["variants"], "--out", "keep.yaml")
    assert (exit_code, Path("keep.yaml").read_text()) == (2, content)
    assert "keep.yaml: exists and is not a ratelab page" in output


def test_page_of_any_release_is_replaced(ratelab, runs):
    Path("comparison.html").write_text(RELEASE_0_1_0_PAGE)
    for name, title in (("variants", "PASS: variants"), ("fleet", "FAIL: small")):
        ratelab("compare", runs[name])
        assert title in Path("comparison.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["small"], "has no variants or hosts to compare"),
        (["small", "./small/"], "is named twice"),
        (["small", "missing"], "missing: is not a run directory"),
        (["fleet", "--out", "missing/page.html"], "cannot be written"),
        (["fleet", "--out", "small"], "small: exists and is not a ratelab page"),
    ],
)
def test_invalid_arguments_are_rejected(ratelab, runs, monkeypatch, arguments, error):
    monkeypatch.chdir(runs["small"].parent)
    exit_code, output = ratelab("compare", *arguments)
    assert (exit_code, error in output) == (2, True)

"""The manual's examples run, its links resolve, and its generated pages are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from ratelab import yaml_document
from ratelab.cli.parser import build_parser
from ratelab.rules import RuleSet, parse_domain
from ratelab.scenario import loading
from ratelab.scenario.engine import validate_scenario
from support.command import TIMEOUT_FLAGS, read_result, run_ratelab

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


def list_anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize(
    ("page", "text"),
    [(page.name, text) for page in PAGES for text in list_code_blocks(page, "yaml")],
    ids=lambda text: text[:20],
)
def test_yaml_example_is_valid(page, text):
    (root,) = yaml_document.parse_documents(text, page)
    if isinstance(root, list):
        assert all("hosts" in play for play in root)
    elif "domain" in root:
        assert RuleSet([parse_domain(root)]).rules
    else:
        validate_scenario(loading.parse_scenario(text, page), "bundled")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for command in re.findall(r"(?m)^ratelab (?!--)(.*)", "".join(list_code_blocks(page, "sh")).replace("\\\n", " ")):
        arguments = shlex.split(re.split(r" (?:--|>|\|) ", command)[0], comments=True)
        assert build_parser().parse_args(arguments).handler
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("example", [0, 1])
def test_scenario_example_runs(tmp_path, example):
    (file := tmp_path / "mine.yaml").write_text(list_code_blocks(ROOT / "docs/reference/scenarios.md", "yaml")[example])
    shortened = [
        ["traffic.duration=4s", "faults.0={kill: redis, at: 1s, for: 100ms}", "expect.recovery=1m"],
        ["traffic.duration=2s", "traffic.mix.visitors.clients=5"],
    ]
    overrides = [f"--set={override}" for override in ["traffic.rate=200/s", *shortened[example]]]
    process = run_ratelab("run", file, *TIMEOUT_FLAGS, *overrides, "--out", tmp_path / "run")
    assert process.returncode == 0, process.stdout + process.stderr
    assert read_result(tmp_path / "run")["totals"]["limited"]


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["render_pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "Run: python docs/generate.py"


def test_every_bundled_scenario_is_in_the_manual():
    assert all(
        f"`{name}`" in (ROOT / "docs/reference/scenarios.md").read_text() for name in loading.list_bundled_scenarios()
    )

import json
import shutil
from pathlib import Path

import pytest

from ratelab.report import analyze_and_report
from support import sample_runs
from support.command import TIMEOUT_FLAGS, run_ratelab
from support.deployment import api, deployment, ratelab  # noqa: F401
from support.limiter import avoid_window_boundary

STORED_RUNS = Path(__file__).parents[1] / "data/format-1"
LAB_SCENARIO = """
name: &markup %s
description: *markup
rules:
  domain: edge
  descriptors: [{key: user, rate_limit: {unit: day, requests_per_unit: 5}}]
routes:
  - {prefix: /local, token_bucket: {max_tokens: 2, tokens_per_fill: 2, fill_interval: 600s}}
  - {prefix: /, rate_limits: [{actions: [{request_headers: {header_name: x-user, descriptor_key: user}}]}]}
traffic:
  rate: 200/s
  duration: 1.5s
  timeout: 60s
  mix:
    *markup : {headers: {x-user: *markup}}
    local: {path: /local}
faults: [{stop: ratelimit}]
"""
EXPECTED_FAILURES = [f"expect.checks.{name}=fail" for name in ("shared_limit", "deployed_limit")]


@pytest.fixture(scope="package")
def lab_run(tmp_path_factory):
    """The run directory and the stdout of a run on a real lab."""
    directory = tmp_path_factory.mktemp("lab")
    (directory / "scenario.yaml").write_text(LAB_SCENARIO % json.dumps(sample_runs.MARKUP))
    avoid_window_boundary(86400, margin=60)
    process = run_ratelab("run", "scenario.yaml", TIMEOUT_FLAGS[0], "--out", "run", cwd=directory)
    assert process.returncode == 0, process.stdout + process.stderr
    return directory / "run", process.stdout


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    """Run directories with their reports, by name: synthetic ones, and the stored real runs."""
    root = tmp_path_factory.mktemp("runs")
    paths = [
        sample_runs.write_run(root / "small"),
        sample_runs.write_empty_run(root / "empty"),
        sample_runs.write_many_classes(root / "many_classes"),
        sample_runs.write_external_run(root / "external"),
        sample_runs.write_markup_run(root / "markup"),
        sample_runs.write_run(root / "expected_failure", *EXPECTED_FAILURES, deployed=sample_runs.DOUBLED_LIMIT),
        sample_runs.write_fleet(root / "fleet"),
        sample_runs.write_parent(root / "unreachable", [], {"a": "ssh: no route"}),
        *(shutil.copytree(STORED_RUNS / name, root / name) for name in ("faults", "rollout", "variants", "killed")),
    ]
    for path in paths:
        analyze_and_report(path)
    return {path.name: path for path in paths}

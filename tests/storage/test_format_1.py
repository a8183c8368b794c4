"""Run directories that release 0.1.0 wrote open whole. Their configs and logs are omitted: nothing reads those."""

import json
import shutil
from pathlib import Path

import pytest

from ratelab.storage.result import Result
from support.command import read_result, run_ratelab

DATA = Path(__file__).parents[1] / "data/format-1"
FAULT_FIELDS = (
    "action",
    "target",
    "began",
    "repaired",
    "failed_open",
    "over_quota",
    "failed_closed",
    "errors",
    "granted_again",
)


def assert_equivalent(stored, current):
    for name in ("verdict", "scenario", "engine", "command", "seconds", "reasons", "latency", "steps", "figures"):
        assert current[name] == stored[name], name
    for name, counts in stored["classes"].items():
        assert counts.items() <= current["classes"][name].items()
    verdicts = {check["name"]: check["verdict"] for check in current["checks"]}
    assert {check["name"]: check["verdict"] for check in stored["checks"]}.items() <= verdicts.items()
    for stored_fault, fault in zip(stored["faults"], current["faults"], strict=True):
        assert [fault[name] for name in FAULT_FIELDS] == [stored_fault[name] for name in FAULT_FIELDS]
    assert current["parts"].keys() == stored["parts"].keys()
    for name, part in stored["parts"].items():
        assert_equivalent(part, current["parts"][name])


@pytest.mark.parametrize("name", ["two-envoys", "faults", "variants", "rollout", "target", "killed"])
def test_a_stored_run_gives_the_result_that_it_gave(tmp_path, name):
    path = shutil.copytree(DATA / name, tmp_path / name)
    stored = json.loads((DATA / ("killed.result.json" if name == "killed" else f"{name}/result.json")).read_text())
    process = run_ratelab("report", path)
    assert process.returncode == (3 if name == "killed" else 0), process.stderr
    assert_equivalent(stored, read_result(path))
    assert Result.model_validate(stored).verdict == stored["verdict"]

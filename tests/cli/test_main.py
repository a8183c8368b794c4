"""Exit codes and error messages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import RATELAB, TIMEOUT_FLAGS, run_ratelab

ROOT = Path(__file__).parents[2]
DRY_RUN = ["--target", "http://127.0.0.1:1", "--dry-run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "two-envoy"], "Did you mean two-envoys?"),
        (["run", "--out", ROOT], "never overwritten"),
        (["run", "--set", "traffic.rate"], "is not KEY=VALUE"),
        (["run", "--set", "faults.0.stop=envoy-d"], 'unknown service "envoy-d"'),
        (["run", "window-edge", "--ratelimit", sys.executable], "window"),
        (["run", "--set", "traffic.mix.pro.headers.key={env: NOT_SET_ANYWHERE}"], "$NOT_SET_ANYWHERE"),
        (["run", "two-envoys", "--rules", "rules.yaml"], "cannot be run with --rules"),
        (["run", "two-envoys", *DRY_RUN], "add: --set faults= --set steps="),
        (["run", "shadow-rollout", *DRY_RUN], "add: --set activate="),
        (["run", "scale-out", *DRY_RUN], "add: --set variants="),
        (["run", "--set", "faults=[{kill: redis}]", *DRY_RUN], "--target cannot kill a service"),
        (["run", "--set", "expect.figures.api_peak_rate=5", *DRY_RUN], "needs a lab's echo API"),
        (["report", ROOT], "is not a run"),
        (["capacity", "--p99", "50"], "is not a duration"),
    ],
)
def test_invalid_input_is_rejected_before_anything_starts(ratelab, arguments, message):
    result = ratelab(*arguments)
    assert (result.code, list(Path().iterdir())) == (2, [])
    assert message in result.text


@pytest.mark.parametrize("arguments", [[], ["two-envoys", "--set", "faults=", "--set", "steps="]])
def test_target_accepts_the_traffic_alone(ratelab, arguments):
    result = ratelab("run", *arguments, "--set", "lab.proxies=3", *DRY_RUN)
    assert (result.code, "12,000 requests" in result.text, "do not apply: proxies" in result.text) == (0, True, True)


@pytest.mark.parametrize("arguments", [["check", "two-envoys", "--", "-v"], ["scenarios", "queue", "--schema"]])
def test_unused_argument_is_a_usage_error(ratelab, arguments):
    with pytest.raises(SystemExit, match="2"):
        ratelab(*arguments)


def test_unexpected_error_is_one_line_and_exit_code_4(ratelab, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("first\nsecond")

    monkeypatch.setattr("ratelab.cli.check.ConfigLinter", raise_error)
    result = ratelab("check", "two-envoys")
    (line,) = result.text.splitlines()
    assert (result.code, "unexpected RuntimeError" in line, line.endswith("first second")) == (4, True, True)


def test_full_disk_is_one_line_and_exit_code_4():
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            [*RATELAB, "scenarios", "queue"], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert (process.returncode, process.stderr) == (4, "ratelab: No space left on device\n")


def test_interrupt_during_the_analysis_points_to_the_recorded_run(ratelab, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("ratelab.cli.report.analyze_and_report", raise_interrupt)
        result = ratelab("run", "shared-counter", *TIMEOUT_FLAGS, "--out", "run")
    assert (result.code, result.text.splitlines()[-1].endswith("ratelab report run")) == (130, True)
    assert ratelab("report", "run").code == 0


def test_text_outside_the_locale_is_escaped(tmp_path):
    (scenario := tmp_path / "s.yaml").write_text("traffic: {mix: {zoë: {}}}", encoding="utf-8")
    process = run_ratelab("explain", scenario, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, "zo\\xeb: GET /")


def test_help_imports_no_library():
    program = "import sys, ratelab.cli; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"pydantic", "numpy", "polars", "rich", "yaml", "requests", "ansible", "locust"} & set(imported)


def test_completion_script_completes_commands():
    completion = "COMP_WORDS=(ratelab cap); COMP_CWORD=1; _shtab_ratelab; echo $COMPREPLY"
    script = f"{run_ratelab('completion', 'bash').stdout}\n{completion}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "capacity\n"

"""Runs the eight steps on one lab, and grades their artifacts."""

import os
import re
import shutil
import time

import pytest

from ratelab import cli
from ratelab.lab import faults
from ratelab.lab.fleet import Fleet
from ratelab.lab.timing import measure_limiter_clock, wait_for_window
from ratelab.progress import ignore_progress
from ratelab.runner.steps import run_steps_on_labs
from ratelab.storage.run_directory import ClockOffset
from ratelab.tutorial import run_steps
from ratelab.tutorial.artifacts import ARTIFACT_NAMES, write_artifacts
from ratelab.tutorial.grading import grade_artifacts

EXPECTED = {
    "01-redis.txt": "PONG\nsave\n\n",
    "04-remaining.txt": "a=99\nb=98\n",
    "05-global.txt": "a1=200\nb1=200\na2=200\nb2=429\na3=429\nb3=429\na4=429\nb4=429\n",
    "06-local.txt": "a1=200\nb1=200\na2=200\nb2=200\na3=429\nb3=429\na4=429\nb4=429\n",
    "07-fail.txt": "down_code=200\nerror=1\nallowed=1\n",
}


@pytest.fixture(scope="module")
def artifacts(lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("artifacts")
    assert list_failures(run_steps(lab, directory)) == []
    return read_files(directory)


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Runs `ratelab steps` in `tmp_path`, and returns its exit code and its output."""
    monkeypatch.setattr(cli, "arm_interrupts", lambda: None)
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        return cli.main(["steps", *arguments]), "".join(capsys.readouterr())

    return run_command


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def list_failures(steps):
    return [step.number for step in steps if not step.ok]


def test_artifacts_have_exact_names_and_values(artifacts):
    assert set(artifacts) == set(ARTIFACT_NAMES)
    assert {name: artifacts[name] for name in EXPECTED} == EXPECTED
    totals = "global_ok_total=3\nlocal_ok_total=4\nfail_open_code=200\ncounted_in=redis\n"
    assert artifacts["08-report.md"].startswith(totals)


def test_second_pass_admits_fewer_and_is_graded_only_with_no_reset(lab, artifacts, run_command, tmp_path):
    wait_for_window(3600, 60, measure_limiter_clock(lab))
    assert run_command("--out", "first")[0] == 0
    assert run_command("--out", "second", "--no-reset")[0] == 0
    assert read_files(tmp_path / "first/artifacts") == artifacts
    second = read_files(tmp_path / "second/artifacts")
    assert second["04-remaining.txt"] == "a=97\nb=96\n"
    assert "global_ok_total=0" in second["08-report.md"]
    assert "That too shows a shared counter" in second["08-report.md"]
    assert list_failures(grade_artifacts(second, is_first_pass=True)) == [4, 5, 6, 7, 8]
    assert run_command("--verify", "second/artifacts")[0] == 1
    assert run_command("--verify", "second/artifacts", "--no-reset")[0] == 0


@pytest.mark.parametrize("arguments", [(), ("--verify", "."), ("--verify", "copy/artifacts")])
def test_output_directory_is_never_overwritten(run_command, tmp_path, arguments):
    write_artifacts({"01-redis.txt": "the user's text"}, tmp_path / "copy/artifacts")
    exit_code, output = run_command(*arguments, "--out", "copy")
    assert (exit_code, "not an empty directory" in output) == (2, True)
    assert read_files(tmp_path) == {"copy/artifacts/01-redis.txt": "the user's text"}


def test_unreachable_lab_does_not_stop_others(fleet, lab, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ratelab.runner.steps.attach_labs", lambda _: Fleet(fleet.location, [lab], {"lost": "no route"})
    )
    grades = run_steps_on_labs(fleet.location, tmp_path, True, ignore_progress)
    assert (list_failures(grades.results[lab.name]), grades.failures) == ([], {"lost": "no route"})
    assert set(read_files(tmp_path / lab.name / "artifacts")) == set(ARTIFACT_NAMES)


def test_interrupted_outage_is_repaired(lab, tmp_path, monkeypatch):
    def apply_and_interrupt(*arguments, apply_fault=faults.apply_fault):
        apply_fault(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(faults, "apply_fault", apply_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_steps(lab, tmp_path)
    assert lab.get_state(lab.get_services("ratelimit")[0]) == "running"


def test_killed_limiter_fails_dependent_steps(lab, tmp_path):
    def kill_before_step_4(activity):
        if activity.startswith("step 4"):
            faults.apply_fault(lab, "kill", "ratelimit")

    assert list_failures(run_steps(lab, tmp_path, report_progress=kill_before_step_4)) == [4, 5, 7, 8]
    assert "counted_in=envoy" in (tmp_path / "08-report.md").read_text()


def test_window_boundary_is_awaited_on_limiter_clock(lab, monkeypatch):
    offset = 3599 - time.time() % 3600
    host = lab.get_host(lab.get_services("ratelimit")[0])
    monkeypatch.setattr(host, "measure_clock_offset", lambda: ClockOffset(offset, 0.1))
    wait_for_window(3600, 10, measure_limiter_clock(lab))
    assert 0.1 <= (time.time() + offset) % 3600 < 3000
    wait_for_window(3600, 10, measure_limiter_clock(lab), pytest.fail)


@pytest.mark.parametrize("is_first_pass", [True, False])
@pytest.mark.parametrize(
    ("name", "original", "replacement", "step_number"),
    [
        ("01-redis.txt", "save\n", "save\n3600 1", 1),
        ("runtime/config/edge.yaml", "100", "1000", 2),
        ("runtime/config/edge.yaml", "domain:", "domain: [", 2),
        ("envoy-a.yaml", "x-plan", "x-tier", 3),
        ("envoy-b.yaml", "max_tokens: 2", "max_tokens: 4", 4),
        ("04-remaining.txt", "b=98", "b=99", 4),
        ("05-global.txt", "b2=429", "b2=200", 5),
        ("05-global.txt", "b1=200\na2=200\nb2=429", "b1=429\na2=200\nb2=200", 5),
        ("05-global.txt", "429", "503", 5),
        ("06-local.txt", "b4=429\n", "", 6),
        ("07-fail.txt", "error=1\nallowed=1", "error=0\nallowed=0", 7),
        ("07-fail.txt", "200", "\x1b[2J500", 7),
        ("08-report.md", "counted_in=redis", "counted_in=envoy", 8),
        ("08-report.md", "global_ok_total=3", "global_ok_total=0", 8),
        ("08-report.md", "- ", "# ", 8),
    ],
)
def test_mistake_fails_its_step(artifacts, name, original, replacement, step_number, is_first_pass):
    steps = grade_artifacts(artifacts | {name: artifacts[name].replace(original, replacement)}, is_first_pass)
    assert list_failures(steps)[0] == step_number
    assert all(step.observed.isprintable() for step in steps)


def test_verify_rejects_eight_429s(artifacts, run_command, tmp_path):
    report = artifacts["08-report.md"].replace("global_ok_total=3", "global_ok_total=0")
    changes = {"05-global.txt": EXPECTED["05-global.txt"].replace("200", "429"), "08-report.md": report}
    write_artifacts(artifacts | changes, tmp_path)
    exit_code, output = run_command("--verify", ".")
    assert (exit_code, re.findall(r"(?m)^ *(\d) .* FAIL", output)) == (1, ["5", "8"])


def test_editor_formatting_is_ignored(artifacts):
    files = artifacts | {"01-redis.txt": 'PONG\n1) "save"\n2) ""\n', "04-remaining.txt": " A = 99 \nB=98"}
    files = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    assert list_failures(grade_artifacts(files, is_first_pass=True)) == []


def test_verify_names_missing_and_duplicated_files(artifacts, run_command, tmp_path):
    write_artifacts(artifacts, tmp_path)
    shutil.copy(tmp_path / "envoy-a.yaml", tmp_path / "envoy-b.yaml")
    (tmp_path / "01-redis.txt").unlink()
    exit_code, output = run_command("--verify", ".")
    assert exit_code == 1
    assert re.search(r"01-redis.txt: missing. +FAIL", output)
    assert re.search(r"envoy-b.yaml: has the.* FAIL", output)
    assert run_command("--verify", "absent") == (
        2,
        "ratelab: --verify: absent matches no directory. Name the directory that holds the artifacts.\n",
    )


def test_verify_grades_and_copies_each_matching_directory(artifacts, run_command, tmp_path):
    write_artifacts(artifacts, tmp_path / "home/one/steps")
    write_artifacts(artifacts | {"04-remaining.txt": "a=99\nb=99\n"}, tmp_path / "home/two/steps")
    exit_code, output = run_command("--verify", "home/*/steps", "--out", "class")
    assert (exit_code, re.findall(r"home/(\w+)/steps .* (\d) of 8", output)) == (1, [("one", "8"), ("two", "7")])
    assert "home/two/steps, step 4: a=99 b=99\n  expected: a=99 b=98" in output
    assert read_files(tmp_path / "class/home/two/steps/artifacts") == read_files(tmp_path / "home/two/steps")


def test_verify_ignores_symlinks_and_fifos(run_command, tmp_path):
    (tmp_path / "private").write_text("hidden\n")
    (tmp_path / "01-redis.txt").symlink_to("private")
    os.mkfifo(tmp_path / "05-global.txt")
    exit_code, output = run_command("--verify", ".")
    assert (exit_code, "hidden" in output) == (1, False)

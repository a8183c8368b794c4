"""Run directories of the sizes and types that a report must handle, written without a lab."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgpack

from ratelab.scenario.loading import parse_scenario
from ratelab.storage.recording import get_reports_path
from ratelab.storage.result import Result
from ratelab.storage.run_directory import RunDirectory, RunManifest
from support.histories import build_fault_events, remove_decisions
from support.recorded import simulate_responses, write_recorded_run

MARKUP = "</script><img src=x onerror=alert(1)>[bold red]*a*|`b`[c](d)&amp;'\"{{7*7}}"
SCENARIO = """
description: Each user gets ten requests per minute
rules:
  domain: api
  descriptors: [{key: user, rate_limit: {unit: minute, requests_per_unit: 10}}]
routes:
  - prefix: /
    rate_limits: [{actions: [{request_headers: {header_name: x-user, descriptor_key: user}}]}]
traffic:
  rate: 10/s
  duration: 3s
  mix:
    users: {headers: {x-user: ann}}
"""
LIMIT = "rules.descriptors.0.rate_limit"
DOUBLED_LIMIT = [f"{LIMIT}.requests_per_unit=20"]


def load_result(run_directory: Path) -> Result:
    return Result.model_validate_json((run_directory / "result.json").read_bytes())


def write_run(
    path: Path, *overrides: str, deployed: Sequence[str] = (), outages: Sequence[tuple[float, float]] = ()
) -> Path:
    """30 requests, of which 10 are allowed. `deployed` overrides only the stack that responds."""
    faults = [{"stop": "ratelimit", "at": f"{start}s", "for": f"{end - start:.3f}s"} for start, end in outages]
    scenario = parse_scenario(SCENARIO, "small", [f"faults={json.dumps(faults)}", *overrides])
    rows, events = simulate_responses(parse_scenario(SCENARIO, "small", [*overrides, *deployed])), []
    for index, (start, end) in enumerate(outages):
        remove_decisions(rows, start - 0.001, end - 0.001)
        events += build_fault_events("ratelimit", start, end, index)
    return write_recorded_run(path, scenario, [rows], events)


def update_manifest(path: Path, **fields: object) -> Path:
    directory = RunDirectory(path)
    directory.write_manifest(directory.read_manifest().model_copy(update=fields))
    return path


def write_parent(path: Path, parts: list[Path], failures: dict[str, str] | None = None) -> Path:
    """The run directory that holds variants or hosts."""
    path.mkdir(exist_ok=True)
    directory, names = RunDirectory(path), [part.name for part in parts]
    directory.scenario.write_text(parse_scenario(SCENARIO, "small").dump_resolved())
    directory.write_manifest(RunManifest(engine="bundled", command="ratelab run", parts=names, failures=failures or {}))
    return path


def write_empty_run(path: Path) -> Path:
    (write_run(path) / "load" / "load.json").unlink()
    return path


def write_many_classes(path: Path) -> Path:
    mix = {f"class-{index}": {"headers": {"x-user": f"u{index}"}} for index in range(1000)}
    return write_run(path, f"traffic.mix={json.dumps(mix)}", "traffic.rate=1000/s", f"{LIMIT}.requests_per_unit=2")


def write_external_run(path: Path) -> Path:
    """A `--target` run with 30 outages."""
    outages = [(start, start + 0.5) for start in range(2, 92, 3)]
    directory = RunDirectory(write_run(path, "traffic.duration=93s", outages=outages))
    (path / "events.jsonl").unlink()
    with get_reports_path(directory.load, 0).open("ab") as reports:  # Shows that the responses have limit headers.
        msgpack.pack({"policies": [(1, "10, 10;w=60")], "cpu_seconds": 1.0}, reports)
    return update_manifest(path, engine="external", services=directory.read_manifest().get_services("envoy"))


def write_markup_run(path: Path) -> Path:
    """Fails, so that a check's detail quotes the header value."""
    values = {
        "name": MARKUP,
        "description": f"{MARKUP}\x1b[2J",
        "traffic.mix": {MARKUP: {"headers": {"x-user": MARKUP}}},
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in values.items()]
    return update_manifest(write_run(path, *overrides, deployed=DOUBLED_LIMIT), command=f"ratelab run {MARKUP}")


def write_fleet(path: Path) -> Path:
    """Four hosts: the second admits too much, and the last is unreachable."""
    names = [f"student-{number:02}.lab.example.org" for number in range(1, 5)]
    deployments = zip(names, ([], DOUBLED_LIMIT, []), strict=False)
    hosts = [write_run(path / name, deployed=deployed, outages=[(2, 2.5)]) for name, deployed in deployments]
    return write_parent(path, hosts, {names[-1]: "ssh: connection timed out"})

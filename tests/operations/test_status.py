"""`ratelab status` on real labs."""

import re

import pytest

from ansible_collections.ratelab.stack.plugins.module_utils.directory import RULES_DIRECTORY
from ratelab.lab import faults
from ratelab.lab.status import ReplicaStatus, find_disagreements, get_lab_status
from ratelab.storage.run_directory import ClockOffset
from support.waiting import wait_until

on_both_engines = pytest.mark.parametrize("fleet", ["bundled", "upstream"], indirect=True)


@on_both_engines
def test_healthy_lab_shows_all_ports_and_its_directory(lab, ratelab):
    exit_code, output = ratelab("status")
    assert exit_code == 0, output
    for service in lab.services:
        assert re.search(rf"(?m)^local +{service.name} +running +127.0.0.1:{service.port}\b", output)
        for name, port in list(service.ports.items())[1:]:
            assert re.search(rf"(?m)^local +{service.name} .* {name} {port}\b", output)
    assert f"Lab directory: {lab.hosts['local'].lab_directory} " in output
    digests = re.findall(r"(\w{16}) +redis +redis +OK +[+-][\d,]+ ±\d+ ms", output)
    assert digests == [digests[0]] * 2


@on_both_engines
def test_frozen_limiter_is_reported_and_not_queried(lab, ratelab, monkeypatch):
    monkeypatch.setattr("ratelab.lab.status.REQUEST_TIMEOUT", None)
    faults.apply_fault(lab, "freeze", "ratelimit-2")
    try:
        exit_code, output = ratelab("status")
    finally:
        faults.repair_fault(lab, "ratelimit-2")
    assert exit_code == 1
    assert output.endswith("local: ratelimit-2 is frozen\n")


@on_both_engines
def test_manually_edited_rules(lab, fleet):
    path = fleet.location.directory / RULES_DIRECTORY / "other.yaml"
    text = path.read_text()
    path.write_text(text.replace("7", "8"))
    try:
        wait_until(
            lambda: sum("other rules than those deployed" in problem for problem in get_lab_status(lab).problems) == 2
        )
    finally:
        path.write_text(text)
    wait_until(lambda: not get_lab_status(lab).problems)


def build_replica(offset=0, error=0.001, **fields):
    defaults = {"digest": "aaaa", "store": "redis", "mode": "redis", "health": "OK", "skew": ClockOffset(offset, error)}
    return ReplicaStatus(**defaults | fields)


@pytest.mark.parametrize(
    ("third_replica", "expected"),
    [
        (build_replica(), []),
        (build_replica(digest="bbbb"), ["rules: aaaa on a, b; bbbb on c"]),
        (build_replica(mode="fallback"), ["mode: redis on a, b; fallback on c"]),
        (build_replica(offset=0.3), ["time: c is at least 298 ms ahead of a"]),
        (build_replica(offset=0.3, error=0.4), []),
    ],
)
def test_replicas_that_disagree(third_replica, expected):
    problems = find_disagreements({"a": build_replica(), "b": build_replica(), "c": third_replica})
    assert [problem.removeprefix("the replicas disagree on the ") for problem in problems] == expected

"""One shared lab for each engine. After each test, its original rules are restored."""

import signal
from pathlib import Path

import pytest

from ratelab.cli import main
from ratelab.lab import rollout
from ratelab.lab.location import LabLocation
from ratelab.provision import lifecycle
from ratelab.scenario.loading import parse_scenario
from support.limiter import get_upstream_command

SCENARIO = """
lab: {proxies: 1, limiters: 2, timeout: 5s, redis: {maxmemory: 8mb}}
rules:
  - domain: edge
    descriptors:
      - {key: plan, value: open, rate_limit: {unit: year, requests_per_unit: 1000000000}}
      - {key: plan, value: shut, rate_limit: {unit: year, requests_per_unit: 0}}
  - {domain: other, descriptors: [{key: user, rate_limit: {unit: hour, requests_per_unit: 7}}]}
routes:
  - {prefix: /local, token_bucket: {max_tokens: 1, fill_interval: 1h}}
  - prefix: /trial
    rate_limits:
      - actions: [&plan {request_headers: {header_name: x-plan, descriptor_key: plan}}]
      - actions: [{generic_key: {descriptor_value: trial}}, *plan]
  - {prefix: /, rate_limits: [{actions: [{request_headers: {header_name: x-plan, descriptor_key: plan}}]}]}
"""


def provision_fleet(location, *overrides):
    return lifecycle.provision_for_run(parse_scenario(SCENARIO, "operations", overrides), location)


@pytest.fixture(scope="package")
def bundled_fleet():
    with provision_fleet(LabLocation(), "lab.fallback=true", "lab.redis.command_timeout=4s") as fleet:
        yield fleet


@pytest.fixture(scope="package")
def upstream_fleet():
    with provision_fleet(LabLocation(ratelimit=Path(*get_upstream_command()))) as fleet:
        yield fleet


@pytest.fixture
def fleet(request, monkeypatch):
    """The bundled engine's, unless the test is parametrized with another. Commands find it as the local lab."""
    fleet = request.getfixturevalue(f"{getattr(request, 'param', 'bundled')}_fleet")
    monkeypatch.setenv("RATELAB_HOME", str(fleet.location.directory.parent))
    return fleet


@pytest.fixture
def lab(fleet):
    (lab,) = fleet.labs
    original_scenario = lab.scenario
    yield lab
    fleet.labs = lifecycle.attach_labs(fleet.location).labs
    if fleet.labs[0].scenario.rule_files != original_scenario.rule_files:
        rollout.activate_rules(fleet.labs[0], original_scenario)


@pytest.fixture
def ratelab(capsys):
    """Run a command in this process, and return its exit code and output."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))
    for number, handler in handlers.items():
        signal.signal(number, handler)

"""A small scenario, and ways to alter its recorded history in one known respect."""

from ratelab.analysis.analyzer import analyze_run
from ratelab.load.record import ABSENT, ResponseMarker
from ratelab.scenario.loading import parse_scenario
from ratelab.storage.run_directory import Event, TimeRange
from ratelab.storage.stored_run import open_run
from support.recorded import START, simulate_responses, write_recorded_run

SCENARIO = """
rules:
  domain: api
  descriptors:
    - {key: user, rate_limit: {unit: second, requests_per_unit: 10}}
    - {key: team, rate_limit: {unit: second, requests_per_unit: 25}}
routes:
  - prefix: /
    rate_limits:
      - actions: [{request_headers: {header_name: x-user, descriptor_key: user}}]
      - actions: [{request_headers: {header_name: x-team, descriptor_key: team}}]
traffic:
  rate: 200/s
  duration: 5s
  mix:
    users: {clients: 4, headers: {x-user: "u{client}"}}
"""
USER_LIMIT, TEAM_LIMIT = "rules.descriptors.0.rate_limit", "rules.descriptors.1.rate_limit"
TEAM = "traffic.mix.users.headers.x-team=red"
HOURLY = [f"{USER_LIMIT}.unit=hour", f"{USER_LIMIT}.requests_per_unit=100"]


def build_scenario(*overrides):
    return parse_scenario(SCENARIO, "test", overrides)


def analyze_history(path, scenario, rows=None, records=(), **options):
    """Without `rows`, the history is that of a correct stack."""
    rows = simulate_responses(scenario) if rows is None else rows
    return analyze_run(open_run(write_recorded_run(path, scenario, [rows], records, **options)))


def get_details(result, verdict="fail"):
    return {check.name: check.detail for check in result.checks if check.verdict == verdict}


def build_span(since, until=None):
    return TimeRange(START + since, START + (since if until is None else until))


def build_fault_events(service, applied, repaired, index=0):
    times = {"applied": applied, "repaired": repaired}
    return [Event(type=name, fault=index, services=[service], span=build_span(time)) for name, time in times.items()]


def remove_decisions(rows, since, until, status=200, flags=ResponseMarker.UPSTREAM, proxy=None):
    """Returns the number of rows that were changed."""
    selected = (rows["planned"] > since) & (rows["planned"] < until) & ((rows["proxy"] == proxy) | (proxy is None))
    for column, value in {"status": status, "flags": flags, "limit": ABSENT, "remaining": ABSENT}.items():
        rows[column][selected] = value
    return int(selected.sum())

"""Usage that is not part of a request's own decision: a seed before the load, and a cost after the response."""

import pytest

from ratelab.errors import InputError
from ratelab.load.record import ResponseMarker
from ratelab.runner.seeding import validate_seeds
from support.histories import HOURLY, USER_LIMIT, analyze_history, build_scenario, get_details
from support.recorded import simulate_responses

BY_USER = "actions: [{request_headers: {header_name: x-user, descriptor_key: user}}]"
DEFERRED = (
    f"routes.0.rate_limits=[{{{BY_USER}, hits_addend: {{number: 0}}}},"
    f" {{{BY_USER}, hits_addend: {{number: 30}}, apply_on_stream_done: true}}]"
)
ONE_CLIENT = ["traffic.mix.users.clients=1", "traffic.rate=4/s"]
SEEDED = [*HOURLY, "traffic.mix.users.seed={api.user: 90}"]


def admit_first(scenario, admitted_count):
    rows = simulate_responses(scenario)
    rows["status"], rows["flags"], rows["remaining"] = 429, ResponseMarker.RATELIMITED, 0
    rows["status"][:admitted_count], rows["flags"][:admitted_count] = 200, ResponseMarker.UPSTREAM
    rows["remaining"][:admitted_count] = range(admitted_count)
    return rows


@pytest.mark.parametrize(
    ("overrides", "admitted_count", "failed_checks"),
    [
        ([*HOURLY, DEFERRED], 4, []),
        ([*HOURLY, DEFERRED], 7, []),  # The cost of the last second may not have arrived.
        ([*HOURLY, DEFERRED], 12, ["shared_limit"]),
        ([*HOURLY, DEFERRED], 1, ["no_false_refusal"]),
        (SEEDED, 10, []),
        (SEEDED, 11, ["shared_limit"]),
        (SEEDED, 9, ["no_false_refusal"]),
    ],
)
def test_admissions_are_bounded(overrides, admitted_count, failed_checks, tmp_path):
    scenario = build_scenario(*ONE_CLIENT, *overrides)
    assert (
        list(get_details(analyze_history(tmp_path, scenario, admit_first(scenario, admitted_count)))) == failed_checks
    )


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("traffic.mix.users.seed={api.usr: 1}", "do not match api.usr. Did you mean api.user"),
        ("traffic.mix.users.seed={api.user: 100}", "expected less than its limit of 100"),
        (f"{USER_LIMIT}.algorithm=token_bucket", "refills during the load"),
        ("lab.store=memory", "needs one shared store"),
    ],
)
def test_seed_that_cannot_hold_is_refused(override, cause):
    with pytest.raises(InputError, match=cause):
        validate_seeds(build_scenario(*SEEDED, override))

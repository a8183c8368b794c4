import statistics
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.traffic import Traffic

FIVE_FOUR_ONE = {"free": {"weight": 5}, "pro": {"weight": 4}, "local": {"weight": 1}}


def build_schedule(listeners=2, mix=None, **traffic):
    return build_load_plan(Traffic(**traffic, mix=mix or {"all": {}}), ["http://proxy"] * listeners).schedule


def get_column(index, **traffic):
    return [request[index] for request in build_schedule(**traffic).iterate_requests()]


def test_classes_are_distributed_exactly_and_evenly_over_the_listeners():
    requests = build_schedule(rate=1000, duration=12, mix=FIVE_FOUR_ONE).iterate_requests()
    counts = Counter((class_index, listener) for _, _, listener, class_index, _ in requests)
    assert counts == {
        (class_index, listener): count for class_index, count in enumerate([3000, 2400, 600]) for listener in (0, 1)
    }


@pytest.mark.parametrize(
    ("mix", "requests", "expected"), [(FIVE_FOUR_ONE, 10, [5, 4, 1]), ({"a": {}, "b": {}}, 30, [15, 15])]
)
def test_a_short_schedule_keeps_the_proportions(mix, requests, expected):
    assert Counter(get_column(3, requests=requests, mix=mix)) == dict(enumerate(expected))


def test_sequential_requests_alternate_from_the_first_listener():
    assert get_column(2, requests=8, mix=FIVE_FOUR_ONE) == [0, 1] * 4


def test_spread_weights_the_listeners():
    assert Counter(get_column(2, listeners=3, requests=1000, spread=[0.9, 0, 0.1])) == {0: 900, 2: 100}


def test_constant_and_burst_arrivals():
    assert get_column(1, rate=4, duration=1) == [0, 0.25, 0.5, 0.75]
    assert get_column(1, rate=4, requests=5, burst=2) == [0, 0, 0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("first", "last", "seconds"), [(100, 500, [150, 250, 350, 450]), (500, 100, [450, 350, 250, 150])]
)
def test_a_ramp_changes_the_rate_linearly(first, last, seconds):
    offsets = get_column(1, rate=first, ramp_to=last, duration=4)
    assert Counter(int(offset + 1e-9) for offset in offsets) == dict(enumerate(seconds))


def test_poisson_gaps_are_exponential_and_depend_on_the_seed():
    traffic = {"rate": 1000, "duration": 20, "arrivals": "poisson"}
    offsets = get_column(1, **traffic)
    gaps = [later - earlier for earlier, later in pairwise(offsets)]
    assert statistics.mean(gaps) == pytest.approx(0.001, rel=0.01)
    assert statistics.stdev(gaps) == pytest.approx(0.001, rel=0.05)
    assert offsets == get_column(1, **traffic) != get_column(1, **traffic, seed=2)


def test_uniform_clients_send_equally_and_reach_every_listener():
    requests = list(build_schedule(requests=400, mix={"all": {"clients": 10}}).iterate_requests())
    assert Counter(request[4] for request in requests) == dict.fromkeys(range(10), 40)
    assert len({(request[2], request[4]) for request in requests}) == 20


def test_zipf_frequency_is_inverse_to_rank():
    counts = Counter(get_column(4, requests=50_000, mix={"all": {"clients": 4, "distribution": "zipf"}}))
    assert counts == pytest.approx({0: 24_000, 1: 12_000, 2: 8000, 3: 6000}, rel=0.04)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rate=st.floats(1, 300),
    ramp_to=st.none() | st.floats(0.01, 300),
    arrivals=st.sampled_from(["constant", "poisson"]),
    burst=st.integers(1, 20),
    listeners=st.integers(1, 4),
    workers=st.integers(1, 7),
)
def test_workers_partition_the_schedule(workers, **traffic):
    full_schedule = build_schedule(
        duration=2, mix={"a": {"clients": 7}, "b": {"clients": 50, "distribution": "zipf"}}, **traffic
    )
    requests = list(full_schedule.iterate_requests())
    assert (
        sorted(request for worker in range(workers) for request in full_schedule.iterate_requests(worker, workers))
        == requests
    )
    assert len(requests) == full_schedule.total
    assert all(0 <= earlier[1] <= later[1] for earlier, later in pairwise(requests))

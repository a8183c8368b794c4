"""The bounds against the algorithms themselves: no correct history violates them, and any extra admission does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelab.algorithms.counters import COUNTERS
from ratelab.analysis.bounds import Bound, Hits, Usage
from ratelab.rules import Window

SECOND = 1_000_000
windows = st.builds(
    Window,
    name=st.just("named"),  # so that no algorithm counts rejections
    algorithm=st.sampled_from(list(COUNTERS)),
    seconds=st.sampled_from([0.25, 1, 3]),
    limit=st.integers(1, 6),
    burst=st.integers(1, 8),
    max_delay=st.sampled_from([0.1, 1]),
)
gaps = st.sampled_from([0, 1, 50_000, 250_000, SECOND])
delays = st.sampled_from([0, 0, 1, 1000, SECOND // 3, 2 * SECOND])
request_lists = st.lists(st.tuples(gaps, st.integers(0, 2), st.integers(0, 3), delays, delays), min_size=1, max_size=60)


def decide_requests(window, requests):
    """The admitted and the rejected hits, each with an interval around its decision time."""
    counters, now, rows = [COUNTERS[window.algorithm]() for _ in range(3)], 1_800_000_000 * SECOND, []
    for gap, counter, cost, outbound, inbound in requests:
        now += gap
        if is_admitted := counters[counter].evaluate(window, cost, now)[0] >= 0:
            counters[counter].consume(window, cost, now)
        rows.append((counter, now - outbound, now + inbound, cost, is_admitted))
    table = np.array(rows)
    return [Hits(*table[table[:, 4] == is_admitted, :4].T) for is_admitted in (1, 0)]


def make_exact(requests):
    return [(gap, counter, 1, 0, 0) for gap, counter, *_ in requests]


@given(windows, request_lists)
def test_admissions_are_within_the_bound(window, requests):
    admitted, _ = decide_requests(window, requests)
    assert not Bound(window).find_peak_usage(admitted).excess.any()


@given(windows, request_lists)
def test_every_rejection_may_have_found_the_counter_full(window, requests):
    admitted, rejected = decide_requests(window, requests)
    assert Bound(window).may_be_full(rejected, Usage(admitted), rejected.cost).all()


@given(windows, request_lists)
def test_with_exact_times_any_extra_admission_is_a_violation(window, requests):
    admitted, rejected = decide_requests(window, make_exact(requests))
    for extra in zip(*rejected, strict=True):
        assert Bound(window).find_peak_usage(Hits(*map(np.append, admitted, extra))).excess.any()


@given(windows, request_lists)
def test_with_exact_times_no_admission_can_pass_for_a_rejection(window, requests):
    admitted, _ = decide_requests(window, [(gap + 7, *rest) for gap, *rest in make_exact(requests)])
    # A bucket is given the benefit of rounding, so a request that exactly empties it needs a margin.
    assert not Bound(window).may_be_full(admitted, Usage(admitted), -1e-5).any()


@pytest.mark.parametrize(("earliest", "excess"), [(SECOND, 1), (SECOND - 1, 0)])
def test_a_request_that_spans_a_boundary_may_belong_to_either_window(earliest, excess):
    hits = Hits(np.zeros(3, int), np.array([earliest, SECOND + 5, SECOND + 6]), np.full(3, SECOND + 9), np.ones(3, int))
    assert Bound(Window("", "fixed_window", 1, 2, 2)).find_peak_usage(hits).excess.max() == excess


def test_requests_on_a_boundary_must_fit_one_of_its_two_windows():
    hits = Hits(np.zeros(5, int), np.full(5, SECOND - 1), np.full(5, SECOND + 1), np.ones(5, int))
    assert Bound(Window("", "fixed_window", 1, 2, 2)).find_peak_usage(hits).excess.max() == 1

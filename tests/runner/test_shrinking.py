from hypothesis import given
from hypothesis import strategies as st

from ratelab.runner.shrinking import minimize_list


@given(st.integers(0, 20), st.sets(st.integers(0, 19), max_size=4))
def test_exactly_the_items_that_cause_the_failure_remain(length, causes):
    causes, trials = {cause for cause in causes if cause < length}, []

    def still_fails(items):
        trials.append(tuple(items))
        return causes <= set(items)

    assert minimize_list(range(length), still_fails) == sorted(causes)
    assert len(trials) == len(set(trials))

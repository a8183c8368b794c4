"""A sample of the simulated runs that `benchmarks/simulation.py` verifies by the thousand."""

from support.ground_truth import BUGS, verify_seed

REGRESSION_SEEDS = [3964, 4040, 5862, 9378]


def test_correct_stacks_never_fail_and_provable_bugs_always_do(tmp_path):
    outcomes = {seed: verify_seed(seed, tmp_path / str(seed)) for seed in [*range(100), *REGRESSION_SEEDS]}
    assert {seed: errors for seed, (_, errors) in outcomes.items() if errors} == {}
    assert {category for category, _ in outcomes.values()} >= {"correct: pass", *(f"{bug}: proven" for bug in BUGS)}

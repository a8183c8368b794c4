"""Chooses the goal, and the combinations of mitigations that are worth a trial."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from ratelab.storage.hardening import Goal, Trial

TARGET_REDUCTION = 100
_MAX_COMBINED = 4


def choose_goal(trials: Sequence[Trial], max_failed_open: int | None, max_false_rejections: int | None) -> Goal:
    """By default: no more false rejections than now, and a hundredth of the fail-opens or else close to the fewest."""
    current = trials[0].total
    rejection_limit = current.false_rejections if max_false_rejections is None else max_false_rejections
    if max_failed_open is None:
        counts = [
            trial.total.failed_open
            for trial in trials
            if not trial.problem and trial.total.false_rejections <= rejection_limit
        ]
        fewest, max_failed_open = min(counts, default=0), current.failed_open // TARGET_REDUCTION
        within_noise = math.ceil(1.2 * fewest + 3 * math.sqrt(fewest))
        if max_failed_open < fewest and within_noise <= current.failed_open * 0.6:  # Less is no clear improvement.
            max_failed_open = within_noise
    return Goal(max_failed_open=max_failed_open, max_false_rejections=rejection_limit)


def rank_trials(trials: Sequence[Trial], goal: Goal, order: Sequence[str]) -> list[Trial]:
    """Those that meet the goal, the smallest change first."""
    passed = (trial for trial in trials if not trial.problem and goal.is_met(trial.total))
    return sorted(passed, key=lambda trial: get_size(trial.mitigations, order))


def get_size(names: Sequence[str], order: Sequence[str]) -> tuple[int, list[int]]:
    """Fewer mitigations are smaller, and then those that come earlier in `order`."""
    return len(names), sorted(map(order.index, names), reverse=True)


def propose_combination(trials: Sequence[Trial], goal: Goal, order: Sequence[str]) -> list[str] | None:
    """The smallest that is predicted to meet the goal, or else to fail open least. It must promise a gain."""
    usable = [
        trial for trial in trials[1:] if not trial.problem and trial.total.false_rejections <= goal.max_false_rejections
    ]
    tried = [set(trial.mitigations) for trial in trials]
    predictions = [(count, names) for count, names in _predict_combinations(usable, order) if set(names) not in tried]
    if passed := rank_trials(trials, goal, order):
        smallest = get_size(passed[0].mitigations, order)[0]
        predictions = [
            (count, names) for count, names in predictions if count <= goal.max_failed_open and len(names) < smallest
        ]
    fewest = min((count for count, _ in predictions), default=0)
    # Counts that differ by less than their noise are equal.
    threshold = goal.max_failed_open if fewest <= goal.max_failed_open else fewest + 3 * math.sqrt(fewest)
    if not passed and fewest >= min((trial.total.failed_open for trial in usable), default=0):
        return None
    return min(
        (names for count, names in predictions if count <= threshold),
        key=lambda names: get_size(names, order),
        default=None,
    )


def _predict_combinations(trials: Sequence[Trial], order: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Under each fault, a combination is assumed to do as well as its best member."""
    for size in range(2, _MAX_COMBINED + 1):
        for members in combinations(trials, size):
            count = sum(
                min(impact.failed_open for impact in impacts)
                for impacts in zip(*(member.faults for member in members), strict=True)
            )
            yield count, sorted({name for member in members for name in member.mitigations}, key=order.index)

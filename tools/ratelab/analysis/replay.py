"""Decides recorded requests again, with the limiter's own decision code and its memory store."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from ratelab.algorithms.decision import CounterState, LimiterModes, LimitRequest
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.envoy.trace import Trace
from ratelab.rules import Rule

ReplayOutcome = Literal["allowed", "queued", "limited in shadow", "limited"]


class Decision(NamedTuple):
    outcome: ReplayOutcome
    rule: str | None
    """The label of the rule that caused it."""


class ReplayInput(NamedTuple):
    """Columns, in order of time."""

    time: Sequence[float]
    client: Sequence[int]
    store: Sequence[int]
    """Requests share counters only within one store."""
    was_rejected: Sequence[int]
    """Such a request is counted only if the replay rejects it too, or if its several limits all count rejections."""


class ReplayOutput(NamedTuple):
    decisions: list[Decision]
    indexes: list[int]
    """For each request, an index into `decisions`."""


def replay_requests(trace_client: Callable[[int], Trace], modes: LimiterModes, requests: ReplayInput) -> ReplayOutput:
    rule_combinations: dict[tuple[Rule | None, ...], int] = {}

    @cache
    def build_limit_request(client: int) -> tuple[LimitRequest, int]:
        trace = trace_client(client)
        rules = tuple([match and match.rule for match in trace.matches])
        request = LimitRequest(trace.matches, [descriptor.cost for descriptor in trace.descriptors], modes)
        return request, rule_combinations.setdefault(rules, len(rule_combinations))

    stores = defaultdict[int, MemoryStore](MemoryStore)
    output, decision_indexes = ReplayOutput([Decision("allowed", None)], []), dict[tuple[int, int], int]()
    for time, client, store, was_rejected in zip(*requests, strict=True):
        request, combination = build_limit_request(client)
        if was_rejected and not _is_always_counted(request) and not stores[store].is_over_limit(request, time):
            output.indexes.append(0)
            continue
        states = stores[store].consume(request, time)
        # A decision depends only on the rules, and on whether each had room, a queue or neither. Few cases occur.
        case = 0
        for remaining, _, delay, _ in states:
            case = case * 3 + (2 if remaining < 0 else delay > 0)
        if (index := decision_indexes.get((combination, case))) is None:
            index = decision_indexes[combination, case] = len(output.decisions)
            output.decisions.append(_describe_decision(request, states))
        output.indexes.append(index)
    return output


def _is_always_counted(request: LimitRequest) -> bool:
    """Its limits count it whatever the decision, and the replay may lack the history of the one that rejected it."""
    rules = [rule for rule, _, _ in request.increments]
    return len(rules) > 1 and not request.modes.stop_when_over and all(rule.counts_rejections for rule in rules)


def _describe_decision(request: LimitRequest, states: list[CounterState]) -> Decision:
    rule_states = [(rule, state) for (rule, _, _), state in zip(request.increments, states, strict=True)]
    exceeded = [rule for rule, (remaining, _, _, _) in rule_states if remaining < 0]
    if request.is_over_limit(states):
        label = next(rule.label for rule in exceeded if not rule.shadow)
        return Decision("limited in shadow" if request.modes.shadow else "limited", label)
    if shadow_rule := next((rule for rule in exceeded if rule.shadow), None):
        return Decision("limited in shadow", shadow_rule.label)
    if request.get_delay(states):
        return Decision("queued", next(rule.label for rule, state in rule_states if state[2] and not rule.shadow))
    return Decision("allowed", None)

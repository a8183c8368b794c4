"""A seeded simulation of a lab, with random rules, traffic, delays and faults, that knows what really happened."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Literal, get_args

import numpy as np

from ratelab.algorithms.decision import LimitRequest
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.envoy.capture import capture_traffic
from ratelab.envoy.trace import Trace
from ratelab.load.record import ABSENT, Failure, ResponseMarker
from ratelab.rules import Algorithm, Match, Rule, build_redis_key
from ratelab.scenario.loading import parse_scenario
from ratelab.scenario.model import RuleSource, Scenario
from ratelab.storage.recording import STORED
from ratelab.storage.run_directory import EnvoyCounts, Event, RedisCounts, Snapshot, TimeRange
from support.recorded import START, build_schedule, get_limit_headers, write_recorded_run

Bug = Literal["leak", "double count", "private counters", "wrong limit", "silent fail-open"]
DURATION, TIMEOUT = 5, 0.05
PROXIES = ("envoy-a", "envoy-b")


@dataclass
class SimulatedFault:
    action: str
    target: str
    since: float
    repaired: float
    recovered: float


@dataclass
class SimulatedRequest:
    planned: tuple[int, float, int, int, int]
    decided: float
    answered: float
    outcome: str = ""
    """`allowed`, `global`, `local`, `failed_open`, `failed_closed`, `unreachable` or `reset`."""
    causes: list[SimulatedFault] = field(default_factory=list)
    limit_request: LimitRequest | None = None
    headers: tuple[int, int] = (ABSENT, ABSENT)
    is_api_error: bool = False
    is_beyond_quota: bool = False

    @property
    def sent(self) -> float:
        return self.planned[1]

    @property
    def proxy(self) -> str:
        return PROXIES[self.planned[2]]


def generate_rate_limit(random: Random) -> dict[str, Any]:
    algorithm = random.choice(["fixed_window", "fixed_window", "windows", *get_args(Algorithm)])
    unit = random.choice(["second", "second", "hour"])
    limit = {"unit": unit, "requests_per_unit": random.randint(3, 15 if unit == "second" else 90)}
    if algorithm == "windows":
        return {"windows": {"short": limit, "long": {"unit": "day", "requests_per_unit": random.randint(10, 60)}}}
    if algorithm == "leaky_bucket":
        return limit | {"algorithm": algorithm, "max_delay": "40ms"}
    return limit if algorithm == "fixed_window" else limit | {"algorithm": algorithm}


def generate_scenario(random: Random) -> dict[str, Any]:
    def build_action(key: str) -> dict[str, Any]:
        action = {"request_headers": {"header_name": f"x-{key}", "descriptor_key": key}}
        return {"actions": [action], "hits_addend": {"format": "%REQ(x-cost)%"}}

    rules: dict[str, Any] = {
        "domain": "api",
        "descriptors": [{"key": key, "rate_limit": generate_rate_limit(random)} for key in ("user", "team")],
    }
    route: dict[str, Any] = {"prefix": "/", "rate_limits": [build_action("user"), build_action("team")]}
    if random.random() < 0.25:
        route["token_bucket"] = {
            "max_tokens": random.randint(5, 30),
            "tokens_per_fill": random.randint(5, 30),
            "fill_interval": "1s",
        }
    headers = [{"x-user": "u{client}"}, {"x-team": "red"}, {"x-user": "u{client}", "x-team": "red"}]
    mix = {
        f"class-{index}": {"clients": random.randint(1, 3), "headers": chosen | {"x-cost": random.choice("1112")}}
        for index, chosen in enumerate(random.sample(headers, random.randint(1, 2)))
    }
    lab = {
        "timeout": f"{TIMEOUT}s",
        "on_failure": random.choice(["open", "open", "closed"]),
        "fallback": random.random() < 0.15,
        "limiter_env": {"STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT": str(random.random() < 0.25).lower()},
    }
    traffic = {
        "rate": f"{random.randint(20, 70)}/s",
        "duration": f"{DURATION}s",
        "mix": mix,
        "seed": random.getrandbits(30),
    }
    traffic["arrivals"] = random.choice(["poisson", "constant"])
    faults = [
        {random.choice(["kill", "freeze"]) if target in ("redis", "ratelimit") else "kill": target}
        | {"at": f"{random.uniform(0.2, 3):.3f}s", "for": f"{random.uniform(0.1, 1.2):.3f}s"}
        for target in random.sample(["redis", "ratelimit", "echo", *PROXIES], random.randint(0, 3))
    ]
    scenario = {"lab": lab, "rules": rules, "routes": [route], "traffic": traffic, "faults": faults}
    if random.random() < 0.25:
        scenario["activate"] = {
            "at": f"{random.uniform(1, 3):.3f}s",
            "rules": scale_limits(rules, random.choice([0.5, 1, 2, 10])),
        }
    return scenario


def scale_limits(rules: Any, factor: float) -> Any:
    def scale(node: dict[str, Any]) -> dict[str, Any]:
        return node | {key: int(node[key] * factor) + (factor != 1) for key in node.keys() & {"requests_per_unit"}}

    return json.loads(json.dumps(rules), object_hook=scale)


class Simulation:
    """Beside the stack runs an ideal limiter, which never fails and sees every request that passes the proxy."""

    def __init__(self, seed: int, bug: Bug | None = None) -> None:
        self.random, self.bug = Random(seed), bug
        settings = generate_scenario(self.random)
        self.scenario = self.deployed = parse_scenario(json.dumps(settings), "simulated")
        if bug == "wrong limit":
            settings["rules"] = scale_limits(settings["rules"], self.random.choice([0.5, 1.01, 3]))
            self.deployed = parse_scenario(json.dumps(settings), "deployed")
        self.capture = capture_traffic(self.scenario)
        self.max_latency = self.random.choice([0, 0, 0.002, 0.04, 0.4])
        self.faults = [
            SimulatedFault(
                fault.action, fault.target, fault.at, repaired, repaired + self.random.choice([0, 0.02, 0.3])
            )
            for fault in self.scenario.faults
            for repaired in [fault.at + (fault.duration or 0)]
        ]
        activation = self.scenario.activate
        self.transition = (activation.at, activation.at + self.random.choice([0, 0.3])) if activation else None
        self.activation_fails = self.random.random() < 0.3
        self.silent_time = self.random.uniform(0, DURATION)
        self.stores, self.ideal_store = defaultdict[object, MemoryStore](MemoryStore), MemoryStore()
        self.redis_keys: dict[str, int] = {}
        self.late_count = 0
        self.requests = [self._plan_request(planned) for planned in build_schedule(self.scenario).iterate_requests()]
        self._late_calls: list[tuple[float, LimitRequest]] = []
        self._pending_kills = sorted((fault.since, fault.target) for fault in self.faults if fault.action == "kill")
        for request in sorted(self.requests, key=lambda request: request.decided):
            self._advance_time(request.decided)
            self._handle_request(request)
        self._advance_time(2 * DURATION)

    def write_run(self, path: Path) -> Path:
        rows = np.array([self._build_row(request) for request in self.requests], STORED)
        return write_recorded_run(path, self.scenario, [rows], [*self._build_events(), *self._build_snapshots()])

    def _plan_request(self, planned: tuple[int, float, int, int, int]) -> SimulatedRequest:
        planned = (planned[0], round(planned[1], 4) + 0.0000505, *planned[2:])  # Never on a boundary.
        outbound, inbound = (self.random.random() ** 3 * self.max_latency / 2 for _ in range(2))
        return SimulatedRequest(planned, planned[1] + outbound, planned[1] + outbound + inbound)

    def _advance_time(self, time: float) -> None:
        """Apply the kills and the delayed calls up to `time`, in order."""
        due: list[tuple[float, str | LimitRequest]] = [*self._pending_kills, *self._late_calls]
        for due_time, item in sorted((entry for entry in due if entry[0] <= time), key=lambda entry: entry[0]):
            if isinstance(item, str):
                self._pending_kills.remove((due_time, item))
                for name in [name for name in self.stores if isinstance(name, tuple) and name[0] == item]:
                    del self.stores[name]
                if item == "redis":
                    self.redis_keys.clear()
            else:
                self._late_calls.remove((due_time, item))
                if not self._find_active(due_time + 1e-6, "redis"):
                    self._consume_in_redis(item, due_time, "")
                    self.late_count += 1

    def _find_active(self, time: float, *targets: str) -> list[SimulatedFault]:
        return [fault for fault in self.faults if fault.target in targets and fault.since <= time < fault.recovered]

    def _trace_request(self, request: SimulatedRequest, scenario: Scenario) -> tuple[Trace, LimitRequest]:
        rules: RuleSource = scenario
        if scenario.activate and self.transition and not self.activation_fails and request.decided > self.transition[1]:
            rules = scenario.activate
        class_name = list(scenario.traffic.mix)[request.planned[3]]
        trace = self.capture.trace_client(class_name, request.planned[4], rules.ruleset)
        return trace, LimitRequest(
            trace.matches, [descriptor.cost for descriptor in trace.descriptors], scenario.lab.modes
        )

    def _handle_request(self, request: SimulatedRequest) -> None:
        trace, call = self._trace_request(request, self.deployed)
        request.limit_request, time = self._trace_request(request, self.scenario)[1], START + request.decided
        if causes := self._find_active(request.decided, request.proxy):
            request.outcome, request.causes = "unreachable", causes
            return
        if not all(self._take_token(request.proxy, trace, time) for _ in trace.buckets):
            request.outcome = "local"
        else:
            self._call_limiter(request, call)
            if request.outcome != "failed_closed":
                self._consult_ideal_limiter(request, request.limit_request)
        request.is_api_error = request.outcome in ("allowed", "failed_open") and bool(
            self._find_active(request.decided, "echo")
        )
        if causes := [
            fault
            for fault in self.faults
            if fault.target == request.proxy and request.decided < fault.since < request.answered
        ]:
            request.outcome, request.causes, request.is_beyond_quota, request.is_api_error = (
                "reset",
                causes,
                False,
                False,
            )

    def _take_token(self, proxy: str, trace: Trace, time: float) -> bool:
        match = Match(Rule("local", (), (self.capture.local_limits[trace.buckets[0].limit].window,)), "bucket")
        return (
            self.stores[proxy, "bucket"].consume(LimitRequest([match], [1], self.scenario.lab.modes), time)[0][0] >= 0
        )

    def _call_limiter(self, request: SimulatedRequest, call: LimitRequest) -> None:
        lab, causes = self.scenario.lab, self._find_active(request.decided, "redis", "ratelimit")
        is_silent = self.bug == "silent fail-open" and 0 <= request.decided - self.silent_time < 0.1
        if is_silent or (causes and not (lab.fallback and [fault.target for fault in causes] == ["redis"])):
            request.outcome = "failed_open" if is_silent else f"failed_{lab.on_failure}"
            request.causes, request.answered = causes, request.answered + (TIMEOUT if self.max_latency else 0)
            if causes and all(fault.action == "freeze" for fault in causes) and self.random.random() < 0.5:
                self._late_calls.append((max(fault.recovered for fault in causes), call))
            return
        if causes:
            states = self.stores["ratelimit", "fallback"].consume(call, START + request.decided)
        else:
            states = self._consume_in_redis(
                call, request.decided, request.proxy if self.bug == "private counters" else ""
            )
        if self.bug == "double count":
            self._consume_in_redis(call, request.decided, "")
        is_rejected = call.is_rejected(states) and not (self.bug == "leak" and self.random.random() < 0.1)
        request.outcome, request.headers = "global" if is_rejected else "allowed", get_limit_headers(call, states)

    def _consume_in_redis(self, call: LimitRequest, time: float, prefix: str) -> Any:
        states = self.stores["redis", prefix].consume(call, START + time)
        for (rule, key_stem, _), state in zip(call.increments, states, strict=True):
            if rule.is_upstream_compatible:
                key = build_redis_key("", key_stem, rule.windows[0], START + time)
                self.redis_keys[key] = rule.windows[0].limit - state[0]
        return states

    def _consult_ideal_limiter(self, request: SimulatedRequest, call: LimitRequest) -> None:
        """A request that the stack rejected must not take quota that the ideal limiter still has."""
        time = START + request.decided
        if request.outcome == "global" and not self.ideal_store.is_over_limit(call, time):
            return
        is_rejected = call.is_rejected(self.ideal_store.consume(call, time))
        request.is_beyond_quota = is_rejected and request.outcome != "global"

    def _build_row(self, request: SimulatedRequest) -> tuple[Any, ...]:
        admitted = (503, 0, 0) if request.is_api_error else (200, 0, ResponseMarker.UPSTREAM)
        response = {
            "global": (429, 0, ResponseMarker.RATELIMITED | ResponseMarker.EMPTY),
            "local": (429, 0, ResponseMarker.LOCAL),
            "failed_closed": (503, 0, ResponseMarker.EMPTY),
            "unreachable": (0, Failure.UNREACHABLE, 0),
            "reset": (0, Failure.RESET, 0),
        }.get(request.outcome, admitted)
        headers = request.headers if response[0] else (ABSENT, ABSENT)
        return (*request.planned, START + request.sent, START + request.answered, *response, *headers, 0, 0)

    def _build_events(self) -> list[Event]:
        events = []
        for index, fault in enumerate(self.faults):
            applied = TimeRange(START + fault.since - 1e-5, START + fault.since + 1e-5)
            events.append(Event(type="applied", fault=index, services=[fault.target], span=applied))
            events.append(Event(type="repaired", fault=index, span=TimeRange(*[START + fault.repaired] * 2)))
        if self.transition:
            span, error = (
                TimeRange(*(START + time for time in self.transition)),
                "refused" if self.activation_fails else None,
            )
            events.append(Event(type="activated", span=span, error=error, rolled_back=self.activation_fails))
        return events

    def _build_snapshots(self) -> list[Snapshot]:
        envoys = {}
        for proxy in set(PROXIES) - {fault.target for fault in self.faults}:
            counts = Counter(request.outcome for request in self.requests if request.proxy == proxy)
            envoys[proxy] = EnvoyCounts(
                requests=counts.total(),
                ok=counts["allowed"],
                over_limit=counts["global"],
                error=counts["failed_open"] + counts["failed_closed"],
                failed_open=counts["failed_open"],
                local_refused=counts["local"],
            )
        redis = RedisCounts(region=1, used_memory=1, evicted_keys=0, counters=self.redis_keys, complete=True)
        return [
            Snapshot(span=TimeRange(START - 1, START - 1), envoys=dict.fromkeys(envoys, EnvoyCounts())),
            Snapshot(span=TimeRange(START + 7, START + 7), final=True, envoys=envoys, stores={"redis": redis}),
        ]

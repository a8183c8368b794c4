"""Derives traffic that exceeds each limit, in isolation from the others, from the candidates that Envoy confirms."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import NamedTuple

from ratelab.envoy.session import CaptureSession
from ratelab.envoy.trace import Trace, match_request
from ratelab.importer.samples import Fillers, build_sample
from ratelab.importer.sizing import LOAD_SECONDS, MIN_REQUESTS, ClassSizer, estimate_capacity
from ratelab.importer.targets import Limit, TargetLimit, list_bucket_targets, list_route_specs, list_rule_targets
from ratelab.rules import Rule
from ratelab.scenario.model import Scenario
from ratelab.scenario.reach import is_limit_matched
from ratelab.scenario.traffic import TrafficClass

MAX_REQUESTS = 10_000
MAX_CLASSES = 100
MAX_SPECS = 50
"""The number of routes that are tried for one limit."""
UNREACHED = "no generated request reaches it"


@dataclass
class GeneratedClass:
    traffic_class: TrafficClass
    """Its weight is its number of requests."""
    purpose: str
    location: str
    trace: Trace
    is_isolated: bool = True
    """False if only its seed keeps another limit from rejecting its requests first."""

    @property
    def settings(self) -> dict[str, object]:
        return self.traffic_class.model_dump(exclude_defaults=True) | {"weight": round(self.traffic_class.weight)}


class Omission(NamedTuple):
    target: TargetLimit
    reason: str

    def __str__(self) -> str:
        return (
            f"{self.target.location}: traffic for {self.target.description}. {self.reason[0].upper()}{self.reason[1:]}."
        )


class TrafficDeriver:
    """The lowest limits come first. With `is_exhaustive`, those beyond MAX_CLASSES are still tried."""

    def __init__(self, scenario: Scenario, session: CaptureSession, is_lab: bool, is_exhaustive: bool) -> None:
        self._scenario, self._session, self._is_lab = scenario, session, is_lab
        self.classes: dict[str, GeneratedClass] = {}
        self.omissions: list[Omission] = []
        self._request_count = 0.0
        targets = [*list_rule_targets(scenario), *list_bucket_targets(scenario, session)]
        targets.sort(key=lambda target: estimate_capacity(target.limit) if target.limit else 0)
        for start in range(0, len(targets), MAX_CLASSES):
            batch = targets[start : start + MAX_CLASSES]
            results = self._derive_classes(batch, start + 1) if is_exhaustive or len(self.classes) < MAX_CLASSES else {}
            for index, target in enumerate(batch):
                self._add_class(target, results.get(index))
        if len(self.classes) < MAX_CLASSES and (unmatched := self._derive_unmatched_class()):
            self.classes[choose_unique_name("unmatched", self.classes)] = unmatched

    def _add_class(self, target: TargetLimit, result: GeneratedClass | str | None) -> None:
        if isinstance(result, str):
            reason = result
        elif result is None or len(self.classes) == MAX_CLASSES:
            reason = f"the scenario already has {MAX_CLASSES} classes"
        elif (weight := result.traffic_class.weight) > MAX_REQUESTS:
            reason = f"the limit is too high to reach: it takes {weight / LOAD_SECONDS:,.0f} requests a second"
        elif self._request_count + weight > MAX_REQUESTS:
            reason = f"the load would exceed {MAX_REQUESTS:,} requests"
        else:
            self._request_count += weight
            self.classes[choose_unique_name(target.class_name, self.classes)] = result
            return
        self.omissions.append(Omission(target, reason))

    def _derive_classes(self, targets: Sequence[TargetLimit], first_number: int) -> dict[int, GeneratedClass | str]:
        """By index, the class or why there is none. Each round captures more candidates of those that remain."""
        results: dict[int, GeneratedClass | str] = {
            index: UNREACHED if target.specs else "no route can reach it" for index, target in enumerate(targets)
        }
        pending = {
            index: self._generate_candidates(target, first_number + index) for index, target in enumerate(targets)
        }
        batch_size = 1
        while candidates := [(index, item) for index, items in pending.items() for item in islice(items, batch_size)]:
            requests = iter(self._session.capture_requests([item for _, item in candidates], (0, 1)))
            for (index, traffic_class), *pair in zip(candidates, requests, requests, strict=False):
                traces = [match_request(request, self._scenario.ruleset) for request in pair]
                if index in pending and (result := self._evaluate_candidate(targets[index], traffic_class, traces)):
                    is_final = isinstance(result, GeneratedClass) and result.is_isolated
                    if is_final or isinstance(results[index], str):
                        results[index] = result
                    if is_final:
                        del pending[index]
            batch_size *= 4
        return results

    def _generate_candidates(self, target: TargetLimit, number: int) -> Iterator[TrafficClass]:
        """The simplest first. No other class and no real client has these values, so none shares their counters."""
        client_id, address = f"ratelab-{{run}}-{number}-{{client}}", f"100.{127 - number // 256}.{number % 256}.1"
        windows = target.limit.windows if isinstance(target.limit, Rule) else ()
        cost = max(min((window.limit for window in windows), default=0) // 20, 1)
        alternatives = [
            Fillers(client_id, client_id, address, cost=cost),
            # Only the inputs of the other limits vary, which spreads the requests over their counters. The address
            # has a documentation prefix: IPv6 has room for the class number and for the client's.
            Fillers(
                client_id.replace("{client}", "0"), client_id, f"2001:db8:{{client}}:{number % 10_000}::1", cost=cost
            ),
            Fillers(str(number), str(number), address, cost=cost),  # A matcher may need a number.
        ]
        for spec in target.specs[:MAX_SPECS]:
            for fillers in alternatives:
                for sub_path in ("", "ratelab"):  # An earlier route may match the prefix itself.
                    if sample := build_sample(
                        self._scenario.config, spec, fillers._replace(sub_path=sub_path), self._is_lab
                    ):
                        yield sample

    def _evaluate_candidate(
        self, target: TargetLimit, traffic_class: TrafficClass, traces: list[Trace]
    ) -> GeneratedClass | str | None:
        """`traces` are those of two clients. None if they show nothing about the target."""
        limit = self._identify_limit(target, traces[0])
        sizer = limit and ClassSizer(limit, traces, self._session.local_limits)
        if not (sizer and sizer.reaches_target):
            rejection = traces[0].request.rejection
            return f"{UNREACHED}: Envoy responds with {rejection}" if rejection and traces[0].request.route else None
        masking_limit = sizer.find_masking_limit()
        if (size := sizer.compute_size(may_seed=self._is_lab)) is None:
            name = masking_limit.label if isinstance(masking_limit, Rule) else "a local bucket"
            return f"{name} rejects its requests first"
        sized_class, purpose = traffic_class.model_copy(update=size._asdict()), f"Exercises {target.description}."
        return GeneratedClass(sized_class, purpose, target.location, traces[0], is_isolated=masking_limit is None)

    def _identify_limit(self, target: TargetLimit, trace: Trace) -> Limit | None:
        """An override stands in for the rule that its descriptor would have matched."""
        for match, descriptor in zip(trace.matches, trace.descriptors, strict=True):
            if match and descriptor.override:
                replaced = self._scenario.ruleset.match(descriptor.domain, descriptor.entries)
                if target.limit is None or (replaced and replaced.rule is target.limit):
                    return match.rule
        return target.limit

    def _derive_unmatched_class(self) -> GeneratedClass | None:
        """Requests for actions that reach no rule, so that the run shows that nothing limits them."""
        scenario = self._scenario
        specs = (
            spec._replace(limit=limit, shape=shape, patterns=[""] * len(shape))
            for spec in list_route_specs(scenario)
            for limit in spec.route.global_limits
            for shape in limit.shapes[:1]
            if not is_limit_matched(scenario.ruleset, limit)
        )
        for spec in islice(specs, MAX_SPECS):
            if spec.limit and (sample := build_sample(scenario.config, spec, Fillers(), self._is_lab)):
                trace = match_request(self._session.capture_requests([sample])[0], scenario.ruleset)
                if trace.descriptors and not any(trace.matches):
                    purpose = "Sends a descriptor that no rule matches."
                    return GeneratedClass(
                        sample.model_copy(update={"weight": MIN_REQUESTS}), purpose, spec.limit.message.where, trace
                    )
        return None


def choose_unique_name(name: str, existing_names: Container[str]) -> str:
    stem = re.sub(r"[\W_]+", "-", name, flags=re.ASCII).strip("-")[:40] or "any"
    candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in existing_names)

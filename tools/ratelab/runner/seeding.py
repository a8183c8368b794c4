"""Fills counters before the load, so that a limit too high to reach is still exceeded."""

import requests

from ratelab.envoy.capture import capture_traffic
from ratelab.envoy.seeds import MIN_WINDOW_SECONDS, can_seed, list_seeds
from ratelab.envoy.trace import Descriptor
from ratelab.errors import InputError, LabError
from ratelab.lab import http
from ratelab.lab.lab import Lab
from ratelab.scenario.model import Scenario
from ratelab.yaml_document import suggest_alternative

TIMEOUT = 30


def validate_seeds(scenario: Scenario) -> None:
    for name, traffic_class in scenario.traffic.mix.items():
        for label, amount in traffic_class.seed.items():
            location, key = scenario.locate_setting("traffic", "mix", name, "seed"), f"traffic.mix.{name}.seed"
            trace = capture_traffic(scenario).trace_client(name, 0, scenario.ruleset)
            rules = {match.rule.label: match.rule for match, _ in trace.increments}
            if label not in rules:
                raise InputError(
                    location, f"{key}: its requests do not match {label}", suggest_alternative(label, rules)
                )
            if not can_seed(rules[label]):
                cause = f"{key}: {label} refills during the load"
                raise InputError(location, cause, f"Seed a fixed or sliding window of at least {MIN_WINDOW_SECONDS} s.")
            if amount >= (limit := min(window.limit for window in rules[label].windows)):
                raise InputError(location, f"{key}: {label} is {amount:,}; expected less than its limit of {limit:,}")
            if scenario.lab.regions > 1 or scenario.lab.store == "memory":
                raise InputError(location, f"{key} needs one shared store", "Remove lab.regions and lab.store.")


def seed_counters(lab: Lab, scenario: Scenario) -> None:
    """Through the limiter, so that it works for every engine and Redis topology."""
    for name, traffic_class in scenario.traffic.mix.items():
        if not traffic_class.seed:
            continue
        capture = capture_traffic(scenario)
        traces = (capture.trace_client(name, client, scenario.ruleset) for client in range(traffic_class.clients))
        distinct = {tuple(seeds): seeds for seeds in (list_seeds(trace, traffic_class.seed) for trace in traces)}
        for descriptor in (descriptor for seeds in distinct.values() for descriptor in seeds.values()):
            _consume_quota(lab, descriptor)


def _consume_quota(lab: Lab, descriptor: Descriptor) -> None:
    message: dict[str, object] = {"entries": [{"key": key, "value": value} for key, value in descriptor.entries]}
    if descriptor.override:
        message["limit"] = {"unit": descriptor.override[0].upper(), "requestsPerUnit": descriptor.override[1]}
    call = {"domain": descriptor.domain, "descriptors": [message], "hitsAddend": descriptor.cost}
    try:
        url = lab.get_url(lab.get_services("ratelimit")[0], "http")
        http.send_request("POST", f"{url}/json", TIMEOUT, json=call).raise_for_status()
    except requests.RequestException as error:
        raise LabError(f"The limiter did not accept a seed of {descriptor.cost:,}: {error}") from None

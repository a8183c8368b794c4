"""Converts a scenario's traffic to the plan that a load worker executes."""

from ratelab.errors import InputError
from ratelab.load.plan import LoadPlan, validate_listener_url
from ratelab.load.schedule import Schedule
from ratelab.scenario.traffic import Traffic


def build_load_plan(traffic: Traffic, listeners: list[str]) -> LoadPlan:
    """The plan for a single worker, with the secrets read from the environment."""
    validate_spread(traffic, len(listeners))
    classes = traffic.mix.values()
    schedule = Schedule(
        total=traffic.total,
        rate=traffic.rate,
        acceleration=(traffic.ramp_to - (traffic.rate or 0)) / (traffic.duration or 1) if traffic.ramp_to else 0,
        poisson=traffic.arrivals == "poisson",
        burst=traffic.burst,
        seed=traffic.seed,
        spread=traffic.spread or [1] * len(listeners),
        weights=[traffic_class.weight for traffic_class in classes],
        clients=[traffic_class.clients for traffic_class in classes],
        zipf=[traffic_class.distribution == "zipf" for traffic_class in classes],
        recorded=traffic.recorded_load.schedule if traffic.recorded_load else (),
    )
    urls = [validate_listener_url(url) for url in listeners]
    templates = [traffic_class.build_template() for traffic_class in classes]
    return LoadPlan(schedule, templates, urls, traffic.timeout, protocol=traffic.protocol)


def validate_spread(traffic: Traffic, listener_count: int, location: str = "traffic.spread") -> None:
    if traffic.spread and len(traffic.spread) != listener_count:
        cause = f"spread has {len(traffic.spread)} weights for {listener_count} listeners"
        raise InputError(location, cause, "Give one weight for each proxy (lab.proxies) or --target.")

"""What a real Envoy does with each distinct request of a scenario's traffic."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self, cast

from pydantic import BaseModel

from ratelab.envoy import templates
from ratelab.envoy.trace import Bucket, CapturedRequest, LocalLimit, Trace, match_request
from ratelab.errors import InputError
from ratelab.rules import RuleSet
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import TrafficClass

CAPTURE_FILE = "capture.json"
REPEAT_COUNT = 8
"""How often a request is sent to a user's config, to notice a descriptor that is random."""
_MAX_CACHED_CAPTURES = 64
_BATCH_SIZE = 50_000


class ClassCapture(NamedTuple):
    requests: list[CapturedRequest]
    """By client. They repeat if there are more clients."""
    is_template: bool = False
    """Whether their values have placeholders for the client."""


class Capture(BaseModel):
    """The content of CAPTURE_FILE."""

    format: Literal[1] = 1
    local_limits: list[LocalLimit]
    classes: dict[str, ClassCapture]

    def get_request(self, class_name: str, client: int) -> CapturedRequest:
        requests, is_template = self.classes[class_name]
        request = requests[client % len(requests)]
        return templates.expand_template(request, client) if is_template else request

    def trace_client(self, class_name: str, client: int, rules: RuleSet) -> Trace:
        return match_request(self.get_request(class_name, client), rules)

    def has_distinct_clients(self, class_name: str) -> bool:
        requests, is_template = self.classes.get(class_name, ClassCapture([]))
        return is_template or len(requests) > 1

    def iterate_requests(self) -> Iterator[CapturedRequest]:
        return (request for requests, _ in self.classes.values() for request in requests)

    def format_bucket(self, bucket: Bucket) -> str:
        name = self.local_limits[bucket.limit].name
        return f"{name} ({', '.join(value for _, value in bucket.entries)})" if bucket.entries else name

    def map_values(self, convert: Callable[[str, str], str]) -> Self:
        classes = {
            name: ClassCapture([request.map_values(convert) for request in requests], is_template)
            for name, (requests, is_template) in self.classes.items()
        }
        return self.model_copy(update={"classes": classes})

    def dump_json(self) -> str:
        return self.model_construct(**_name_fields(dict(self))).model_dump_json(warnings=False)


_captures: dict[str, Capture] = {}


def capture_traffic(scenario: Scenario) -> Capture:
    """Secrets are read from the environment. Equal configs and requests are captured once in a process."""
    if load := scenario.traffic.recorded_load:
        return cast(Capture, load.capture)
    mix = scenario.traffic.mix
    requests = [(name, value.clients, vars(value.build_template())) for name, value in mix.items()]
    locations = [route.route.where for route in scenario.config.routes]
    key = hashlib.sha256(ascii([scenario.config.json_text, locations, requests]).encode()).hexdigest()
    if key not in _captures:
        if len(_captures) == _MAX_CACHED_CAPTURES:
            _captures.clear()
        _captures[key] = _capture_classes(scenario, mix)
    return _captures[key]


def capture_stand_ins(scenario: Scenario) -> Capture:
    """For a scenario whose secrets are not available, or must not be shown."""
    return capture_traffic(
        scenario.replace_mix({name: value.substitute_stand_ins() for name, value in scenario.traffic.mix.items()})
    )


def _capture_classes(scenario: Scenario, mix: Mapping[str, TrafficClass]) -> Capture:
    from ratelab.envoy.session import CaptureSession  # slow to import, and a stored run does not need it

    config_text, repeats = scenario.config.json_text, [0] * (REPEAT_COUNT if scenario.envoy else 0)
    samples = {
        name: templates.choose_sample(value, config_text) if value.has_distinct_clients else [0]
        for name, value in mix.items()
    }
    classes = {}
    with CaptureSession(scenario.config) as session:
        results = iter(session.capture_clients([(mix[name], clients + repeats) for name, clients in samples.items()]))
        for name, clients in samples.items():
            sample, traffic_class = dict(zip(clients, results, strict=False)), mix[name]
            if any(next(results)[1:3] != sample[0][1:3] for _ in repeats):
                cause = f"Envoy applies different limits to identical requests of {name}, so none can be verified"
                fix = "Make the request avoid a runtime_fraction, a weighted cluster's name, a request id or the time."
                raise InputError(scenario.locate_setting("traffic", "mix", name), cause, fix)
            if len(sample) in (1, traffic_class.clients):
                requests = list(sample.values())
                classes[name] = ClassCapture(requests[:1] if len(set(requests)) == 1 else requests)
            elif inferred := templates.infer_templates(traffic_class, sample):
                classes[name] = ClassCapture(inferred, is_template=len(set(sample.values())) > len(set(inferred)))
            else:
                batches = (
                    range(start, traffic_class.clients)[:_BATCH_SIZE]
                    for start in range(0, traffic_class.clients, _BATCH_SIZE)
                )
                classes[name] = ClassCapture(
                    [request for batch in batches for request in session.capture_requests([traffic_class], batch)]
                )
        return Capture.model_construct(local_limits=session.local_limits, classes=classes)


def _name_fields(value: Any) -> Any:
    """Named tuples become objects without their defaults, so that the file is readable."""
    if isinstance(value, dict):
        return {key: _name_fields(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return {
            key: _name_fields(item)
            for key, item in value._asdict().items()
            if item != value._field_defaults.get(key, ...)
        }
    return list(map(_name_fields, value)) if isinstance(value, list | tuple) else value

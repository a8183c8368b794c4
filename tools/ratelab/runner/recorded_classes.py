"""Turns distinct recorded requests into traffic classes: one for each method and route."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ratelab.envoy.capture import Capture, ClassCapture
from ratelab.envoy.literal import capture_literals
from ratelab.envoy.session import CaptureSession
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.load.request import LiteralRequest
from ratelab.scenario.traffic import TrafficClass
from ratelab.storage.arrays import IntArray

MAX_DISTINCT_REQUESTS = 1_000_000
_MAX_CLASSES = 200

UNSCHEDULED = {"duration": None, "ramp_to": None, "arrivals": "constant", "burst": 1, "before_edge": None}
"""The keys of `traffic` that shape a generated schedule, reset."""


class RecordedClasses(NamedTuple):
    mix: dict[str, TrafficClass]
    capture: Capture
    class_indexes: IntArray
    """For each distinct request, as is `clients`."""
    clients: IntArray


def classify_requests(
    config: EnvoyConfig, requests: Sequence[LiteralRequest], counts: IntArray, base: TrafficClass
) -> RecordedClasses:
    """`counts` says how often each request occurs. `base` has the headers that every request also carries."""
    with CaptureSession(config) as session:
        captured = capture_literals(session, requests, base)
    names = [
        f"{request.method} {result.route or 'without a route'}"
        for request, result in zip(requests, captured, strict=True)
    ]
    if len(set(names)) > _MAX_CLASSES:
        names = [request.method for request in requests]
    members = defaultdict(list)
    for index, name in enumerate(names):
        members[name].append(index)
    mix, classes = {}, {}
    class_indexes, clients = np.zeros((2, len(requests)), np.int64)
    for class_index, (name, indexes) in enumerate(sorted(members.items())):
        class_indexes[indexes], clients[indexes] = class_index, range(len(indexes))
        weighted = base.model_copy(update={"weight": float(counts[indexes].sum())})
        mix[name] = weighted.replace_requests([requests[index] for index in indexes])
        classes[name] = ClassCapture([captured[index] for index in indexes])
    return RecordedClasses(
        mix, Capture.model_construct(local_limits=session.local_limits, classes=classes), class_indexes, clients
    )

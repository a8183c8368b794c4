"""Captures requests that were recorded, so that no text in them is a placeholder."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from ratelab.envoy.session import CaptureSession
from ratelab.envoy.trace import CapturedRequest
from ratelab.load.request import LiteralRequest
from ratelab.scenario.traffic import TrafficClass

_BATCH_SIZE = 50_000


def capture_literals(
    session: CaptureSession, requests: Sequence[LiteralRequest], base: TrafficClass | None = None
) -> list[CapturedRequest]:
    """`base` has the headers that every request also carries."""
    captured: dict[int, CapturedRequest] = {}
    base = base or TrafficClass()
    for start in range(0, len(requests), _BATCH_SIZE):
        groups = defaultdict(list)
        for index, (method, _, headers) in enumerate(requests[start : start + _BATCH_SIZE], start):
            groups[method, *headers].append(index)
        batches = [
            (base.replace_requests([requests[index] for index in indexes]), range(len(indexes)))
            for indexes in groups.values()
        ]
        captured.update(zip(chain.from_iterable(groups.values()), session.capture_clients(batches), strict=True))
    return [captured[index] for index in range(len(requests))]

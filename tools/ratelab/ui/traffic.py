"""The traffic form, and the load that it starts."""

import math
import secrets
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Annotated, Literal, Self

from pydantic import BaseModel

from ratelab.errors import InputError
from ratelab.formatting import format_count
from ratelab.lab.lab import Lab
from ratelab.runner.experiment import RowsCallback
from ratelab.runner.workers import LoadGenerator, LocustProcess
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import Traffic, TrafficClass
from ratelab.ui.fields import require_integer
from ratelab.ui.results import MAX_MARKS
from ratelab.yaml_document import suggest_alternative

_POLL_INTERVAL = 0.05


class ClassSummary(BaseModel):
    request: str
    has_distinct_clients: bool

    @classmethod
    def from_class(cls, traffic_class: TrafficClass) -> Self:
        request = " · ".join(traffic_class.format_request())
        return cls(request=request, has_distinct_clients=traffic_class.has_distinct_clients)


class TrafficForm(BaseModel):
    shape: Literal["sequential", "burst", "steady"]
    traffic_class: str = ""
    """Empty selects the scenario's whole mix."""
    clients: Annotated[int, require_integer(1, 10_000)] = 1
    requests: Annotated[int, require_integer(1, MAX_MARKS)] = 1
    rate: Annotated[int, require_integer(1, 10_000)] = 1
    seconds: Annotated[int, require_integer(1, 600)] = 1

    @property
    def title(self) -> str:
        shapes = {
            "sequential": format_count(self.requests, "sequential request"),
            "burst": f"A burst of {self.requests}",
            "steady": f"{self.rate:,}/s for {self.seconds} s",
        }
        return f"{shapes[self.shape]} · {self.traffic_class or 'all classes'} · {format_count(self.clients, 'client')}"

    def apply_to_scenario(self, scenario: Scenario) -> Scenario:
        classes, selected = scenario.traffic.mix, self.traffic_class
        if selected and selected not in classes:
            raise InputError("traffic_class", f"unknown class {selected}", suggest_alternative(selected, classes))
        mix = {
            name: classes[name].model_copy(update={"clients": self.clients})
            for name in classes
            if selected in ("", name)
        }
        schedules = {
            "sequential": {"requests": self.requests},
            "burst": {"requests": self.requests, "burst": self.requests, "rate": self.requests},
            "steady": {"duration": self.seconds, "rate": self.rate},
        }
        traffic = Traffic.model_validate(schedules[self.shape] | {"mix": mix, "seed": secrets.randbits(32)})
        return scenario.model_copy(update={"traffic": traffic})


class _InteractiveLoadGenerator(LoadGenerator):
    def _wait_until_connected(self, worker: LocustProcess) -> int:
        """The user may have stopped every proxy, so unreachable listeners are request errors, not a failure."""
        return int(worker.read_first_report()["pid"])


def run_load(lab: Lab, traffic: Traffic, on_rows: RowsCallback, stop_event: Event) -> None:
    """Send the traffic to the lab in its current state. Nothing is stored."""
    with (
        TemporaryDirectory(prefix="ratelab-") as directory,
        _InteractiveLoadGenerator(traffic, lab.listeners, lab.load_hosts, Path(directory)) as load,
    ):
        start_time = time.time() + _POLL_INTERVAL
        # A start on a whole second aligns the chart with the windows of a per-second limit.
        load.start(math.ceil(start_time) if traffic.duration else start_time)
        while not (load.wait(_POLL_INTERVAL) or stop_event.is_set()):
            on_rows(load.read_new_rows())
        load.stop()
        load.wait(1)
        on_rows(load.read_new_rows())

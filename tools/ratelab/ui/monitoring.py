"""Reads the state of the lab's processes, and the limiters' decision logs."""

import re

from pydantic import BaseModel

from ratelab.lab.faults import get_service_states
from ratelab.lab.lab import Lab
from ratelab.lab.service import Service, ServiceState
from ratelab.services import PROBE_DOMAIN, ServiceKind
from ratelab.ui.session import SWITCHABLE_KINDS

_LOG_LINE_COUNT = 60
_DECISION_LINE = re.compile(rf'(?m)(ALLOW|DENY) time=([\d.]+) (?!rule="{PROBE_DOMAIN}\.)(.*)$')


class ServiceNode(BaseModel):
    name: str
    kind: ServiceKind
    host: str
    port: int
    region: int
    state: ServiceState
    has_switch: bool


class DecisionLine(BaseModel):
    decision: str
    time: float
    fields: str


def read_nodes(lab: Lab) -> list[ServiceNode]:
    states = get_service_states(lab, [service for service in lab.services if service.kind != "relay"])
    return [
        ServiceNode(
            **vars(service),
            port=service.port,
            state=state,
            has_switch=service.kind in SWITCHABLE_KINDS,
        )
        for service, state in states.items()
    ]


def read_decisions(lab: Lab, limiter: Service, start_time: float) -> list[DecisionLine]:
    """Return the limiter's last decisions since `start_time`, which is on the controller's clock."""
    start_time += lab.get_host(limiter).measure_clock_offset().offset
    return [
        DecisionLine(decision=decision, time=time, fields=fields)
        for decision, time, fields in _DECISION_LINE.findall(lab.read_logs(limiter, _LOG_LINE_COUNT))
        if float(time) >= start_time
    ]

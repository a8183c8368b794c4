"""Events from the Ansible plugins to the ratelab command that runs them, as JSON lines on a pipe."""

import json
import os
from typing import Literal

PIPE_VARIABLE = "RATELAB_EVENTS"
EventType = Literal["task", "failed", "invalid_input", "access"]


def emit_event(event_type: EventType, host: str, payload: object) -> None:
    """Does nothing under plain `ansible-playbook`."""
    if descriptor := os.environ.get(PIPE_VARIABLE):
        os.write(int(descriptor), json.dumps([event_type, host, payload]).encode() + b"\n")

#!/usr/bin/python
from __future__ import annotations

DOCUMENTATION = """
module: ratelab_confirm
short_description: Record a lab on its host, and verify that its proxies rate limit
description: Also creates C(.ratelab/scratch), where the login user's load workers cache bytecode.
author: ratelab contributors (!UNKNOWN)
extends_documentation_fragment: ratelab.stack.lab
options:
  manifest: {description: The JSON description by which the ratelab command attaches., type: str, required: true}
  overrides: {description: The inventory's overrides of the scenario., type: list, elements: str, default: []}
  listeners: {description: The address and port of each proxy to probe by name., type: dict, required: true}
  limiter_count: {description: How many consecutive probes each proxy must limit., type: int, required: true}
  standalone:
    description: Whether the whole lab is on this host. If so, a rerun may rely on the probe of ratelab_preflight.
    type: bool
    default: false
"""

EXAMPLES = """
- name: Verify envoy-a
  ratelab.stack.ratelab_confirm:
    directory: /opt/ratelab
    manifest: "{{ plan.manifest }}"
    listeners: {envoy-a: [127.0.0.1, 10083]}
    limiter_count: 1
"""

import os

from ..module_utils.agent import Agent
from ..module_utils.directory import MANIFEST_PATH
from ..module_utils.entry_point import Parameters, Result, run_module
from ..module_utils.managers import ServiceManager
from ..module_utils.system import get_login_uid

OPTIONS = {
    "manifest": {"required": True},
    "overrides": {"type": "list", "elements": "str", "default": []},
    "listeners": {"type": "dict", "required": True},
    "limiter_count": {"type": "int", "required": True},
    "standalone": {"type": "bool", "default": False},
}


def execute_task(manager: ServiceManager, parameters: Parameters, check_mode: bool) -> Result:
    agent = Agent(manager)
    changed = agent.read_file(MANIFEST_PATH) != parameters["manifest"]
    if not check_mode:
        if changed:
            agent.write_file(MANIFEST_PATH, parameters["manifest"], 0o600)
        manager.directory.scratch.mkdir(mode=0o700, exist_ok=True)
        os.chown(manager.directory.scratch, get_login_uid(), -1)
        agent.confirm_limiting(parameters["listeners"], parameters["limiter_count"])
        manager.directory.write_call("confirm", parameters)
    return {"changed": changed}


def main() -> None:
    run_module(OPTIONS, execute_task)


if __name__ == "__main__":
    main()

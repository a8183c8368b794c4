#!/usr/bin/python
from __future__ import annotations

DOCUMENTATION = """
module: ratelab_teardown
short_description: Remove a lab from its host
description: Removes the units, the firewall table and the files that ratelab wrote. Other files stay.
author: ratelab contributors (!UNKNOWN)
extends_documentation_fragment: ratelab.stack.lab
"""

EXAMPLES = """
- name: Remove the lab
  ratelab.stack.ratelab_teardown: {directory: /opt/ratelab}
"""

from ..module_utils.entry_point import Parameters, Result, run_module
from ..module_utils.managers import ServiceManager

OPTIONS: Parameters = {}


def execute_task(manager: ServiceManager, parameters: Parameters, check_mode: bool) -> Result:
    exists = manager.directory.has_marker()
    if exists and not check_mode:
        records = manager.directory.read_records()
        # Cleanup commands run after all units have stopped, so the firewall outlives the ports that it guards.
        manager.remove_services(records)
        manager.directory.delete()
    return {"changed": exists}


def main() -> None:
    run_module(OPTIONS, execute_task)


if __name__ == "__main__":
    main()

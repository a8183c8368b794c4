#!/usr/bin/python
from __future__ import annotations

DOCUMENTATION = """
module: ratelab_service
short_description: Converge all of a role's services in one call
description:
  - Validates new configuration, writes files and units, restarts what changed, and waits for the probes.
  - Removes the role's services and files that are no longer declared. Never replaces a file that it did not write.
  - Makes no call to the host if ratelab_preflight found that the same arguments would change nothing.
  - Supports check mode and diff mode. Paths are relative to O(directory).
author: ratelab contributors (!UNKNOWN)
extends_documentation_fragment: ratelab.stack.lab
options:
  role: {description: The name under which the services are recorded., type: str, required: true}
  services:
    description: The services to run.
    type: list
    elements: dict
    default: []
    suboptions:
      name: {description: The service name., type: str, required: true}
      unit: {description: The content of the systemd or supervisord unit., type: str, required: true}
      files: {description: Content by path. A change restarts the service., type: dict, default: {}}
      ports: {description: Its ports. The main one comes first., type: list, elements: int, default: []}
      revision: {description: Identifies the program's build. A change restarts the service., type: str, default: ""}
      executable: {description: A program on the host. A new size or mtime restarts the service., type: str}
      capture_stdout: {description: Create C(.ratelab/access/NAME.log) for the unit., type: bool, default: false}
      validate: {description: A command that checks a copy of the new files., type: list, elements: str, default: []}
      version: {description: A command that prints the version., type: list, elements: str, default: []}
      cleanup: {description: A command to run after the service is removed., type: list, elements: str, default: []}
      probes:
        description: Readiness probes, which must all pass. Each has one of get, send and run.
        type: list
        elements: dict
        default: []
        suboptions: &probe
          address: {description: The address to connect to., type: str, default: 127.0.0.1}
          port: {description: The TCP port., type: int}
          get: {description: An HTTP path that must return 200., type: str}
          send: {description: Text to send., type: str}
          run: {description: A command that must succeed., type: list, elements: str}
          expect: {description: A regular expression that the response must contain., type: str, default: ""}
          lines: {description: All lines of the response in any order., type: list, elements: str}
      restart_unless: {description: A probe whose failure restarts a running service., type: dict, suboptions: *probe}
  rule_files: {description: Content by path. Services reload these without a restart., type: dict, default: {}}
  secret_files: {description: Content by path. Written with mode 0600 and never shown., type: dict, default: {}}
  password: {description: The Redis password. It is validated and masked in all output., type: str, default: ""}
  scripts: {description: Content by name. Written to C(.ratelab/bin) with mode 0755., type: dict, default: {}}
"""

EXAMPLES = """
- name: Run one service
  ratelab.stack.ratelab_service:
    directory: /opt/ratelab
    role: web
    services:
      - name: web
        unit: "{{ lookup('template', 'web.service.j2') }}"
        files: {web.conf: "{{ lookup('template', 'web.conf.j2') }}"}
        ports: [8000]
        probes: [{port: 8000, get: /ready}]
"""

RETURN = """
actions: {description: The changes made or due., returned: always, type: list, sample: [restart redis]}
"""

import re

from ..module_utils.change_set import ChangeSet
from ..module_utils.entry_point import Parameters, Result, run_module
from ..module_utils.managers import ServiceManager
from ..module_utils.system import HostError

_COMMAND = {"type": "list", "elements": "str", "default": []}
_FILES = {"type": "dict", "default": {}}
_PROBE = {
    "address": {"default": "127.0.0.1"},
    "port": {"type": "int"},
    "get": {},
    "send": {},
    "run": {"type": "list", "elements": "str"},
    "expect": {"default": ""},
    "lines": {"type": "list", "elements": "str"},
}
_SERVICE = {
    "name": {"required": True},
    "unit": {"required": True},
    "files": _FILES,
    "ports": {"type": "list", "elements": "int", "default": []},
    "revision": {"default": ""},
    "executable": {},
    "capture_stdout": {"type": "bool", "default": False},
    "validate": _COMMAND,
    "version": _COMMAND,
    "cleanup": _COMMAND,
    "probes": {"type": "list", "elements": "dict", "default": [], "options": _PROBE},
    "restart_unless": {"type": "dict", "options": _PROBE},
}
OPTIONS = {
    "role": {"required": True},
    "services": {"type": "list", "elements": "dict", "default": [], "options": _SERVICE},
    "rule_files": _FILES,
    "secret_files": {**_FILES, "no_log": True},
    "password": {"default": "", "no_log": True},
    "scripts": _FILES,
}


def execute_task(manager: ServiceManager, parameters: Parameters, check_mode: bool) -> Result:
    if not re.fullmatch(r"[\w!#$%&()*+,./;=?@^~-]*", parameters["password"], re.ASCII):
        raise HostError("The Redis password may contain only ASCII letters, digits and _!#$%&()*+,./;=?@^~-")
    changes = ChangeSet(manager, parameters)
    result = changes.build_result()
    changes.validate_configs()
    if not check_mode:
        changes.apply_changes()
        manager.directory.write_call(parameters["role"], parameters)
    return result


def main() -> None:
    run_module(OPTIONS, execute_task)


if __name__ == "__main__":
    main()

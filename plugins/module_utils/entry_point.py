"""The options and the error handling that all modules share."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any, Callable, Dict  # noqa: UP035

from .managers import MANAGERS, ServiceManager
from .system import HostError

# Hosts may have Python 3.8.
Parameters = Dict[str, Any]  # noqa: UP006
Result = Parameters
Task = Callable[[ServiceManager, Parameters, bool], Result]
"""The last argument is check mode."""

COMMON_OPTIONS = {
    "directory": {"type": "str", "required": True},  # Type path would expand a $ in the name.
    "manager": {"choices": list(MANAGERS), "default": "systemd"},
}


def hash_parameters(parameters: Parameters) -> str:
    return hashlib.sha256(json.dumps(parameters, sort_keys=True).encode()).hexdigest()


def call_task(task: Task, parameters: Parameters, check_mode: bool) -> Result:
    os.umask(0o022)
    try:
        manager = MANAGERS[parameters["manager"]](parameters["directory"])
        manager.directory.check_owner()
        return task(manager, parameters, check_mode)
    except (HostError, OSError) as error:
        return {"failed": True, "msg": str(error)}


def run_module(options: Parameters, task: Task) -> None:
    from ansible.module_utils.basic import AnsibleModule  # Absent when an action plugin pipes these sources.

    module: Any = AnsibleModule({**COMMON_OPTIONS, **options}, supports_check_mode=True)  # type: ignore[no-untyped-call]
    result = call_task(task, module.params, module.check_mode)
    (module.fail_json if result.get("failed") else module.exit_json)(**result)

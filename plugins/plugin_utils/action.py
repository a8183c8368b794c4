"""Avoids packaging and starting an Ansible module, which costs about 0.4 s a call, wherever the result is the same."""

from __future__ import annotations

import json
from pathlib import Path
from types import ModuleType
from typing import Any

from ansible.module_utils.common.parameters import remove_values
from ansible.plugins.action import normal
from ansible.utils.display import Display

from ..module_utils.entry_point import COMMON_OPTIONS, Parameters, Result, call_task, hash_parameters

_PLUGINS = Path(__file__).parents[1]


class LabAction(normal.ActionModule):
    """Skips a call that the preflight found converged. Otherwise runs the module's function in the cheapest way."""

    module: ModuleType

    def run(self, tmp: str | None = None, task_vars: Any = None) -> Any:
        _result, tagged = self.validate_argument_spec(COMMON_OPTIONS | self.module.OPTIONS)  # type: ignore[no-untyped-call]
        parameters = json.loads(json.dumps(tagged))
        converged = task_vars["ansible_facts"].get("ratelab_converged", [])
        if (digest := hash_parameters(parameters)) in converged:
            remaining = [other for other in converged if other != digest]
            return {"changed": False, "actions": [], "ansible_facts": {"ratelab_converged": remaining}}
        result = self.call_module(parameters, task_vars)
        # This call may have restarted a service that others depend on, so the preflight's findings no longer hold.
        return {"ansible_facts": {"ratelab_converged": []}} | result

    def call_module(self, parameters: Parameters, task_vars: Any) -> Result:
        check_mode = bool(self._task.check_mode)
        if task_vars.get("ratelab_in_process"):
            return call_task(self.module.execute_task, parameters, check_mode)
        result: Result
        if "ratelab_python" in task_vars and self._is_pipelining_enabled("new"):
            python = self._templar.template(task_vars["ratelab_python"])
            result = self._pipe_sources(python, parameters, check_mode)
        else:
            result = self._execute_module(module_args=parameters, task_vars=task_vars)
        return result

    def _pipe_sources(self, python: str, parameters: Parameters, check_mode: bool) -> Any:
        """The modules need only the standard library, so the host can run them without importing AnsibleModule."""
        module_path = Path(str(self.module.__file__))
        Display().vvv(f"Using module file {module_path}")
        sources = dict.fromkeys(["plugins", "plugins.modules", "plugins.module_utils"], "")
        sources["plugins.modules.main"] = module_path.read_text()
        sources |= {
            f"plugins.module_utils.{path.stem}": path.read_text() for path in _PLUGINS.glob("module_utils/*.py")
        }
        request = json.dumps([sources, parameters, check_mode])
        script = f"{(_PLUGINS / 'plugin_utils/remote_call.py').read_text()}run_request({request!r})\n"
        command = f"{self._compute_environment_string()} {python} -I -S"  # type: ignore[no-untyped-call]
        process = self._low_level_execute_command(command.strip(), in_data=script.encode())  # type: ignore[no-untyped-call]
        results = [line for line in process["stdout"].splitlines() if line.startswith("{")]
        if results and not process["rc"]:
            result = json.loads(results[-1])
        else:
            output = {"module_stdout": process["stdout"], "module_stderr": process["stderr"], "rc": process["rc"]}
            result = {"failed": True, "msg": f"{python} did not run {module_path.stem} to its end.", **output}
        return remove_values(result, set(filter(None, [parameters.get("password")])))  # type: ignore[no-untyped-call]

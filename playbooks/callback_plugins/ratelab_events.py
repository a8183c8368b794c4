"""Report each host's progress, failure and agent to the ratelab command, if it runs the playbook."""

import gc
import re
from typing import Any

from ansible.plugins.callback import CallbackBase

# Imported here, in Ansible's main process, so that the forked workers inherit what the lookups need.
import ratelab.lab.rule_files
import ratelab.provision.programs
from ratelab.provision.events import emit_event

ratelab.provision.artifacts.describe_requirements()  # Cached, for the same reason.

# Ansible forks a worker for every task, and each collection in a worker copies the pages that it inherited.
gc.freeze()
gc.set_threshold(100_000)


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "notification"
    CALLBACK_NAME = "ratelab_events"

    def v2_runner_on_start(self, host: Any, task: Any) -> None:
        if task.action.startswith("ratelab.stack.") or task.name == "Install the programs":
            emit_event("task", host.name, task.name)

    def v2_runner_on_ok(self, result: Any) -> None:
        if result.task.action == "ratelab.stack.ratelab_confirm":
            emit_event("task", result.host.name, "ready")
        if not (access := result.result.get("ansible_facts", {}).get("__ratelab_access")):
            return
        host, connection = result.host.name, access["connection"]
        if connection not in ("ssh", "local"):
            emit_event("failed", host, f"ansible_connection is {connection}; expected ssh or local.")
            return
        control_socket = access["control_socket"] if connection == "ssh" else ""
        emit_event("access", host, {**access["agent"], "index": access["index"], "control_socket": control_socket})

    def v2_runner_on_failed(self, result: Any, ignore_errors: bool = False) -> None:
        emit_event("failed", result.host.name, describe_failure(result.result))

    def v2_runner_on_unreachable(self, result: Any) -> None:
        self.v2_runner_on_failed(result)


def describe_failure(result: dict[str, Any]) -> str:
    if "module_stderr" in result:  # The module did not run to its end, and Ansible's message says only that.
        output = f"{result['module_stderr']}\n{result.get('module_stdout', '')}".strip()[-2000:] or "no output"
        advice = "Check that ratelab_python is a working Python 3.8 or newer, and that Ansible can become root."
        return f"The module exited with status {result.get('rc', 'unknown')}: {output}\n{advice}"
    message = re.sub(r"(?s)^.*The lookup plugin '[\w.]+' failed: |^Task failed: ", "", str(result.get("msg")))
    return "\n".join(filter(None, [message.strip(), result.get("stderr", "").strip()]))

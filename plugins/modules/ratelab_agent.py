#!/usr/bin/python
from __future__ import annotations

DOCUMENTATION = """
module: ratelab_agent
short_description: Start the process through which the ratelab command controls a lab
description:
  - The process keeps this task's privileges, so that a fault costs one round trip and no login.
  - It listens on loopback until one client sends O(token), and exits when that client disconnects.
  - Without such a client it exits after five minutes.
author: ratelab contributors (!UNKNOWN)
extends_documentation_fragment: ratelab.stack.lab
options:
  token: {description: A random secret., type: str, required: true}
"""

EXAMPLES = """
- name: Start the agent
  ratelab.stack.ratelab_agent: {directory: /opt/ratelab, token: "{{ token }}"}
"""

RETURN = """
agent: {description: The port on the host's loopback and the lab's settings., returned: success, type: dict}
"""

import hmac
import json
import os
import signal
import socket
from contextlib import suppress

from ..module_utils.agent import Agent
from ..module_utils.entry_point import Parameters, Result, run_module
from ..module_utils.managers import ServiceManager
from ..module_utils.system import HostError

OPTIONS = {"token": {"required": True, "no_log": True}}
ACCEPT_TIMEOUT = 300
TOKEN_TIMEOUT = 10


def execute_task(manager: ServiceManager, parameters: Parameters, check_mode: bool) -> Result:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Ignored from before the fork, since the session may end before the child has left it.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if os.fork() == 0:
            try:
                detach_process()
                serve_requests(accept_client(listener, parameters["token"].encode()), Agent(manager))
            finally:
                os._exit(0)
        settings = {
            "directory": parameters["directory"],
            "manager": parameters["manager"],
            "python": manager.directory.find_python(),
        }
        return {"agent": {"port": listener.getsockname()[1], **settings}}


def detach_process() -> None:
    os.setsid()
    os.chdir("/")
    null_device = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null_device, descriptor)


def accept_client(listener: socket.socket, token: bytes) -> socket.socket:
    signal.alarm(ACCEPT_TIMEOUT)
    while True:
        connection = listener.accept()[0]
        connection.settimeout(TOKEN_TIMEOUT)
        with suppress(OSError):
            if hmac.compare_digest(connection.recv(len(token)), token):
                signal.alarm(0)
                listener.close()
                connection.settimeout(None)
                return connection
        connection.close()


def serve_requests(connection: socket.socket, agent: Agent) -> None:
    """Each request and each response is one line of JSON."""
    for line in connection.makefile("rb"):
        method, args = json.loads(line)
        try:
            response = {"result": getattr(agent, method)(*args)}
        except Exception as error:
            response = {"error": str(error) if isinstance(error, (HostError, OSError)) else repr(error)}
        connection.sendall(json.dumps(response).encode() + b"\n")


def main() -> None:
    run_module(OPTIONS, execute_task)


if __name__ == "__main__":
    main()

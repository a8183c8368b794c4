"""Imported by a locustfile, this makes each test of plain `locust -f` a run, with its verdict as the exit code."""

import json
import logging
import socket
import subprocess
import sys
from typing import Any

from locust import events
from locust.argument_parser import LocustArgumentParser
from locust.env import Environment

from ratelab.locustfile.channel import Channel
from ratelab.locustfile.master import add_listener, register_listeners

_controllers: list[subprocess.Popen[bytes]] = []


def _add_options(parser: LocustArgumentParser, **_: object) -> None:
    for flag, metavar, help_text in (
        ("--ratelab-scenario", "SCENARIO", "The rules, routes and faults. The default is the lab that is up."),
        ("--ratelab-out", "DIR", "The run directory. The default is under runs/."),
    ):
        parser.add_argument(flag, metavar=metavar, default="", help=help_text, include_in_web_ui=False)
    parser.add_argument(
        "--ratelab-show-clients", action="store_true", help="Store client values, not hashes.", include_in_web_ui=False
    )


def _start_controller(environment: Environment) -> Channel:
    """It is another process, because it needs threads and sockets that gevent has not patched."""
    options: Any = environment.parsed_options
    connection, remote_end = socket.socketpair()
    hosts = [environment.host] if environment.host else [user_class.host for user_class in environment.user_classes]
    settings = {
        "descriptor": remote_end.fileno(),
        "locustfile": (environment.parsed_locustfiles or [options.locustfile])[0],
        "hosts": list(dict.fromkeys(filter(None, hosts))),
        "seconds": options.run_time,
        **{name: getattr(options, f"ratelab_{name}") for name in ("scenario", "out", "show_clients")},
    }
    with remote_end:
        command = [sys.executable, "-m", "ratelab.cli.locust_controller", json.dumps(settings)]
        # In its own session, it outlives Ctrl-C and still reports.
        _controllers.append(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[remote_end.fileno()], start_new_session=True)
        )
    return Channel(connection)


def _set_exit_code(environment: Environment) -> None:
    """A failure that the locustfile itself has set is kept."""
    exit_code = _controllers.pop().wait()
    logging.info("ratelab: %s", {0: "pass", 1: "fail", 3: "inconclusive"}.get(exit_code, "no verdict"))
    environment.process_exit_code = exit_code or environment.process_exit_code or 0


add_listener(events.init_command_line_parser, _add_options)
register_listeners(_start_controller, _set_exit_code)

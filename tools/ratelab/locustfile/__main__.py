"""Locust's own main function, as the controller starts it. The first line of stdin is the command, as JSON.

The end of stdin means that the controller has finished or died.
"""

import locust  # noqa: F401  # isort: skip  # It monkey-patches the standard library, so it is imported first.

import base64
import json
import os
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import gevent
from gevent.fileobject import FileObjectPosix
from locust.env import Environment
from locust.main import main as run_locust
from locust.runners import MasterRunner

from ratelab.locustfile.channel import Channel
from ratelab.locustfile.master import register_listeners


def _list_local_files(root: Path, opened_paths: set[str]) -> dict[str, bytes]:
    """The modules and data files under `root` that the locustfile has loaded, by relative path."""
    module_paths = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    paths = {Path(os.path.normpath(Path(path).absolute())) for path in (*opened_paths, *module_paths) if path}
    installed = *map(Path, map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))), Path(__file__).parents[1]
    return {
        str(path.relative_to(root)): path.read_bytes()
        for path in paths
        if path.is_relative_to(root)
        and path.is_file()
        and path.suffix != ".pyc"
        and not any(map(path.is_relative_to, installed))
    }


def _unpack_files(files: dict[str, str]) -> str:
    os.chdir(directory := tempfile.mkdtemp(prefix="ratelab-"))
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(base64.b64decode(content))
    return directory


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The controller handles Ctrl-C.
    stdin = FileObjectPosix(os.dup(sys.stdin.fileno()), "rb")
    command = json.loads(stdin.readline() or "{}") or sys.exit()
    directory = _unpack_files(command["files"]) if command.get("files") else None
    opened_paths = set[str]()

    def exit_at_end_of_input() -> None:
        stdin.read()
        remove_files()
        os._exit(0)  # ZeroMQ would block the exit on heartbeats that are queued for a dead peer.

    def remove_files() -> None:
        if directory:
            shutil.rmtree(directory, ignore_errors=True)

    def note_opened_path(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path):
            opened_paths.add(str(arguments[0]))

    def connect_channel(environment: Environment) -> Channel:
        channel = Channel(socket.socket(socket.AF_UNIX))
        channel.connection.connect(command["socket"])
        if isinstance(environment.runner, MasterRunner):
            path = Path(command["arguments"][1])
            root = Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent
            files = _list_local_files(root, {*opened_paths, str(path)})
            channel.send_message(port=environment.runner.server.port, root=str(root), files=files)
        return channel

    if "--master" in command["arguments"]:
        sys.addaudithook(note_opened_path)
    sys.modules["ratelab.locust"] = ModuleType("ratelab.locust")  # A locustfile that imports it gets no second run.
    register_listeners(connect_channel, lambda _: None)
    gevent.spawn(exit_at_end_of_input)
    sys.argv[1:] = command["arguments"]
    try:
        run_locust()  # type: ignore[no-untyped-call]
    finally:
        remove_files()


if __name__ == "__main__":
    main()

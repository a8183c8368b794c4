"""Starts any number of workers through one SSH session, because sshd allows only ten sessions on a connection.

`serve COMMAND...` runs on the load host, and starts COMMAND with each forwarded connection as its stdin and stdout.
`connect HOST PORT` runs on the controller, where it stands in for one such process. Both first read a token from stdin.
"""

import hmac
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import msgpack

from ratelab.load.record import WRITE_ERROR_EXIT_BASE

TOKEN_BYTES = 32
TOKEN_TIMEOUT = 5


def serve_workers(command: list[str]) -> None:
    token, listener = sys.stdin.buffer.read(TOKEN_BYTES), socket.create_server(("127.0.0.1", 0))

    def accept_connections() -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(TOKEN_TIMEOUT)
                if hmac.compare_digest(connection.recv(TOKEN_BYTES), token):
                    connection.setblocking(True)
                    subprocess.Popen(command, stdin=connection.fileno(), stdout=connection.fileno())

    threading.Thread(target=accept_connections, daemon=True).start()
    os.write(sys.stdout.fileno(), msgpack.packb({"port": listener.getsockname()[1]}))
    sys.stdin.buffer.read()


def connect_worker(host: str, port: int) -> None:
    connection = socket.create_connection((host, port))

    def forward_commands() -> None:
        with suppress(OSError):
            while data := os.read(sys.stdin.fileno(), 2**16):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=forward_commands, daemon=True).start()
    try:
        while data := connection.recv(2**16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except ConnectionError:
        pass  # The recording shows that the worker died.
    except OSError as error:
        os._exit(WRITE_ERROR_EXIT_BASE + (error.errno or 0))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", *worker_command]:
            serve_workers(worker_command)
        case ["connect", address, port_text]:
            connect_worker(address, int(port_text))

"""Relays TCP connections to one service on loopback.

The control port takes a line of JSON that maps names to impairments, or to null to remove one. An empty line changes
nothing. The response holds the current impairments.
"""

import argparse
import asyncio
import json
from functools import partial
from weakref import WeakSet

import uvloop

from ratelab.relay.connection import ClientEndpoint, Http2Endpoint, RedisEndpoint
from ratelab.relay.impairment import Impairment

LOOPBACK = "127.0.0.1"
_ENDPOINT_TYPES = {"http2": Http2Endpoint, "redis": RedisEndpoint}


class Relay:
    def __init__(self, server_port: int, protocol: str) -> None:
        self._server_port, self._endpoint_type = server_port, _ENDPOINT_TYPES[protocol]
        self._impairments: dict[str, Impairment] = {}
        self._endpoints = WeakSet[ClientEndpoint]()
        self._tasks: set[asyncio.Task[None]] = set()

    def accept_client(self, client: str) -> ClientEndpoint:
        endpoint = self._endpoint_type(client, self._impairments)
        self._endpoints.add(endpoint)
        self._tasks.add(task := asyncio.create_task(self._connect_server(endpoint)))
        task.add_done_callback(self._tasks.discard)
        return endpoint

    async def handle_control(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        changes = json.loads((await reader.readline()).strip() or "{}")
        for name, fields in changes.items():
            self._impairments.pop(name, None)
            if fields:
                self._impairments[name] = impairment = Impairment(*fields)
                if impairment.action == "reset":
                    self._reset_connections(name, impairment)
        for endpoint in list(self._endpoints) if changes else ():
            endpoint.apply_impairments()
        writer.write(json.dumps(self._impairments).encode() + b"\n")
        writer.close()

    async def _connect_server(self, endpoint: ClientEndpoint) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: endpoint.peer, LOOPBACK, self._server_port)
        except OSError:
            await asyncio.sleep(0)  # The client's transport may not exist yet.
            endpoint.peer.connection_lost(None)

    def _reset_connections(self, name: str, impairment: Impairment) -> None:
        if self._impairments.get(name) is not impairment:
            return
        for endpoint in filter(lambda endpoint: endpoint.is_affected(impairment), list(self._endpoints)):
            endpoint.send_reset()
            endpoint.peer.send_reset()
        if impairment.interval:
            asyncio.get_running_loop().call_later(impairment.interval, self._reset_connections, name, impairment)
        else:
            del self._impairments[name]


async def serve_relay(args: argparse.Namespace) -> None:
    relay, loop = Relay(args.to, args.protocol), asyncio.get_running_loop()
    listeners = [
        await loop.create_server(partial(relay.accept_client, client), args.host, int(port))
        for client, port in (listener.split("=") for listener in args.listeners)
    ]
    listeners.append(await asyncio.start_server(relay.handle_control, LOOPBACK, args.control))
    await asyncio.gather(*(listener.serve_forever() for listener in listeners))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ratelab.relay", description=__doc__)
    parser.add_argument("listeners", nargs="+", metavar="CLIENT=PORT")
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--control", type=int, required=True, metavar="PORT")
    parser.add_argument("--to", type=int, required=True, metavar="PORT", help="the service's port, on loopback")
    parser.add_argument("--protocol", choices=_ENDPOINT_TYPES, required=True)
    uvloop.run(serve_relay(parser.parse_args()))


if __name__ == "__main__":
    main()

"""Runs the limiter on listeners that are already open."""

import asyncio
import gc
import os
import signal
import socket
from typing import Any, NoReturn

import h2corn
import uvloop

from ratelab.limiter import status, web, workers
from ratelab.limiter.grpc_server import GrpcServer
from ratelab.limiter.rule_loader import RuleLoader
from ratelab.limiter.service import RateLimitService
from ratelab.limiter.settings import Settings
from ratelab.limiter.statsd import StatsdReporter

_HTTP_OPTIONS: dict[str, Any] = {"runtime_threads": 1, "lifespan": "off", "access_log": False, "date_header": False}


def run_server(settings: Settings, rule_loader: RuleLoader, listeners: dict[str, socket.socket]) -> NoReturn:
    gc.freeze()
    gc.set_threshold(500_000)  # requests form no cycles, and frequent collections would rescan the cached ones
    is_parent, worker_sockets = workers.fork_workers(settings.workers)
    uvloop.new_event_loop().run_until_complete(
        _serve_until_stopped(RateLimitService(settings, rule_loader), listeners, is_parent, worker_sockets)
    )
    os._exit(0)


async def _serve_until_stopped(
    service: RateLimitService, listeners: dict[str, socket.socket], is_parent: bool, sockets: list[socket.socket]
) -> None:
    settings, grpc_server, stop_requested = service.settings, GrpcServer(service), asyncio.Event()
    children = workers.ChildWorkers(sockets if is_parent else [])
    statsd = settings.statsd and StatsdReporter(service, settings.statsd)

    async def drain_on_request() -> None:
        await stop_requested.wait()
        await asyncio.gather(grpc_server.drain(), children.stop_processes())
        if statsd:
            await statsd.flush()

    jobs = [service.run_background_tasks(), grpc_server.serve(listeners.get("GRPC_UDS") or listeners["GRPC_PORT"])]
    jobs += [children.monitor_processes(), drain_on_request(), *([statsd.flush_periodically()] if statsd else [])]
    if is_parent:
        applications = web.create_applications(service, children)
        jobs += [_serve_http(applications[name], listeners[name], settings) for name in applications.keys() & listeners]
    else:
        jobs.append(workers.serve_parent(sockets[0], lambda: status.collect_samples(service), stop_requested))
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
    if service.decision_log:
        service.decision_log.flush()
    done.pop().result()


async def _serve_http(application: web.Application, listener: socket.socket, settings: Settings) -> None:
    log_format: Any = "json" if settings.log_json else "text"
    config = h2corn.Config(bind=(f"fd://{listener.fileno()}",), log_format=log_format, **_HTTP_OPTIONS)
    await h2corn.Server(application, config).serve()

"""The HTTP listeners: /json and /healthcheck, the debug port, and Prometheus."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import json_format

from ratelab.limiter import responses, status
from ratelab.limiter.messages_pb2 import RateLimitRequest, RateLimitResponse
from ratelab.limiter.metrics import Sample
from ratelab.limiter.requests import MAX_MESSAGE_BYTES
from ratelab.limiter.service import RateLimitService
from ratelab.limiter.workers import ChildWorkers

Receive: TypeAlias = Callable[[], Awaitable[Any]]
Send: TypeAlias = Callable[[Any], Awaitable[None]]
Application: TypeAlias = Callable[[Any, Receive, Send], Awaitable[None]]


class TextResponse(NamedTuple):
    text: str
    status: int = 200
    content_type: str = "text/plain; charset=utf-8"


Handler: TypeAlias = Callable[[bytes], Awaitable[TextResponse]]


def create_applications(service: RateLimitService, children: ChildWorkers) -> dict[str, Application]:
    """Keyed by the environment variable that sets each listener's address."""

    async def post_json(body: bytes) -> TextResponse:
        if len(body) > MAX_MESSAGE_BYTES:
            return TextResponse(f"The request body exceeds the limit of {MAX_MESSAGE_BYTES} bytes.\n", 413)
        try:
            message = json_format.Parse(body, RateLimitRequest()).SerializeToString()
        except (json_format.ParseError, UnicodeError) as error:
            return TextResponse(f"{error}\n", 400)
        results: asyncio.Queue[bytes | Exception] = asyncio.Queue()
        service.handle_request(message, results.put_nowait)
        if isinstance(response := await results.get(), Exception):
            return TextResponse(f"{response}\n", 400)  # upstream returns 400 for Redis errors too
        text = json.dumps(json_format.MessageToDict(RateLimitResponse.FromString(response)))
        return TextResponse(text, 200 if response.startswith(responses.OK) else 429, "application/json")

    async def get_health(_: bytes) -> TextResponse:
        health = status.get_health(service)
        return TextResponse(health.description, 200 if health.is_serving else 500)

    async def get_rules(_: bytes) -> TextResponse:
        return TextResponse("".join(f"{line}\n" for line in service.rule_loader.ruleset.listing))

    async def get_runtime(_: bytes) -> TextResponse:
        return TextResponse(json.dumps(status.get_runtime_status(service)), content_type="application/json")

    async def get_metrics(_: bytes) -> TextResponse:
        samples = chain(status.collect_samples(service), await children.collect_samples())
        text = await asyncio.to_thread(_render_metrics, samples)  # a large scrape must not block decisions
        return TextResponse(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    return {
        "PORT": _create_router({"/json": post_json, "/healthcheck": get_health}),
        "DEBUG_PORT": _create_router({"/rlconfig": get_rules, "/admin/runtime": get_runtime}),
        "PROMETHEUS_ADDR": _create_router({service.settings.metrics_path: get_metrics}),
    }


def _render_metrics(samples: Iterable[Sample]) -> str:
    # Imported on the first scrape, because importing prometheus_client would delay the first decision after a restart.
    from ratelab.limiter.exposition import render_metrics

    return render_metrics(samples)


async def _read_body(receive: Receive) -> bytes:
    """Stops once the body exceeds the size limit."""
    body = bytearray()
    event: Any = {"more_body": True}
    while event.get("more_body") and len(body) <= MAX_MESSAGE_BYTES:
        body += (event := await receive()).get("body", b"")
    return bytes(body)


def _create_router(handlers: Mapping[str, Handler]) -> Application:
    async def route_request(scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        with suppress(OSError):  # the client disconnected
            if handler := handlers.get(scope["path"]):
                response = await handler(await _read_body(receive))
            else:
                response = TextResponse(f"This port serves {' and '.join(handlers)}.\n", 404)
            headers = [(b"content-type", response.content_type.encode())]
            await send({"type": "http.response.start", "status": response.status, "headers": headers})
            await send({"type": "http.response.body", "body": response.text.encode(errors="backslashreplace")})

    return route_request

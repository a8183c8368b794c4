"""The page's HTTP server. It can stop services, so it listens only on loopback and requires a token."""

import logging
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request, send_from_directory
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import make_server

from ratelab.errors import InputError
from ratelab.lab.service import LOOPBACK
from ratelab.paths import DATA
from ratelab.scenario.units import describe_validation_error
from ratelab.ui.controller import Controller, format_error
from ratelab.ui.fault_form import parse_fault_form
from ratelab.ui.policy import PolicyForm
from ratelab.ui.traffic import TrafficForm

_POLL_INTERVAL = 0.1
"""The server delays each state response, because a background tab throttles the page's own timers."""
_MAX_BODY_SIZE = 64 * 1024
_PAGE_CSP = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_REPORT_CSP = "sandbox allow-scripts; frame-ancestors 'none'"  # Its scripts are inline, so it gets an opaque origin.


class _SwitchCommand(BaseModel):
    name: str
    is_on: bool


class _GuidedLabCommand(BaseModel):
    name: str


def open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError):
        raise InputError("--port", f"{port} is in use or not permitted", "Omit it to get a free port.") from None


@contextmanager
def serve_page(controller: Controller, listener: socket.socket) -> Iterator[str]:
    """Yield the page's URL. The token is its path, so every relative link carries it and no cookie is needed."""
    token, port = secrets.token_urlsafe(24), listener.getsockname()[1]
    forbidden = Forbidden("Open the complete URL that `ratelab ui` printed. It contains a token.")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = DispatcherMiddleware(forbidden, {f"/{token}": _create_app(controller)})
    server = make_server(LOOPBACK, port, app, threaded=True, fd=listener.fileno())
    Thread(target=server.serve_forever, args=[_POLL_INTERVAL]).start()
    try:
        yield f"http://{LOOPBACK}:{port}/{token}/"
    finally:
        server.shutdown()


def _create_app(controller: Controller) -> Flask:
    app = Flask(__name__, static_folder=DATA / "templates", static_url_path="/static")
    app.config["MAX_CONTENT_LENGTH"] = _MAX_BODY_SIZE
    app.before_request(_validate_origin)
    app.after_request(_add_security_headers)
    state = controller.state
    commands: dict[str, Callable[[Any], None]] = {
        "guided_lab": lambda body: controller.start_guided_lab(_GuidedLabCommand.model_validate(body).name),
        "free_play": lambda _: controller.start_free_play(),
        "policy": lambda body: controller.apply_policy(
            PolicyForm.model_validate(body, context=state.configuration.engine)
        ),
        "switch": lambda body: controller.switch_service(**dict(_SwitchCommand.model_validate(body))),
        "fault": lambda body: controller.inject_fault(parse_fault_form(body)),
        "repair": lambda _: controller.repair_faults(),
        "traffic": lambda body: controller.start_load(TrafficForm.model_validate(body)),
        "stop": lambda _: controller.stop_traffic(),
        "reset": lambda _: controller.reset_lab(),
        "dismiss": lambda _: controller.dismiss_error(),
    }

    def serialize_state() -> Response:
        return Response(state.model_dump_json(by_alias=True), mimetype="application/json")

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("ui/index.html")

    @app.get("/state")
    def get_state() -> Response:
        controller.last_poll_time = time.monotonic()
        time.sleep(_POLL_INTERVAL)
        return serialize_state()

    @app.post(f"/commands/<any({', '.join(commands)}):name>")
    def run_command(name: str) -> ResponseReturnValue:
        try:
            commands[name](request.get_json())
        except ValidationError as error:
            detail = error.errors()[0]
            return {"error": describe_validation_error(detail), "field_path": detail["loc"]}, 422
        return serialize_state()

    @app.get("/reports/<name>")
    def get_report(name: str) -> Response:
        if not ((card := state.cards.get(name)) and card.run_directory):
            abort(404, f"The guided lab {name} has no verdict yet.")
        response = send_from_directory(card.run_directory, "report.html")
        response.headers["Content-Security-Policy"] = _REPORT_CSP
        return response

    @app.errorhandler(Exception)
    def report_error(error: Exception) -> ResponseReturnValue:
        if isinstance(error, HTTPException):
            return error
        state.error = format_error(error)
        return {"error": state.error}, 400 if isinstance(error, InputError) else 500

    return app


def _validate_origin() -> None:
    """The Host header may have any port, so that the page works through an SSH tunnel."""
    if urlsplit(request.host_url).hostname not in (LOOPBACK, "localhost"):
        abort(403, f"Host is {request.host}; expected {LOOPBACK} or localhost.")
    if request.origin not in (None, own_origin := request.host_url.rstrip("/")):
        abort(403, f"Origin is {request.origin}; expected {own_origin}.")


def _add_security_headers(response: Response) -> Response:
    response.headers.setdefault("Content-Security-Policy", _PAGE_CSP)
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Cache-Control"] = "no-store"
    return response

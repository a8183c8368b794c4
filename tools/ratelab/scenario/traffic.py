"""The `traffic` section: the request schedule and the traffic classes."""

import json
import os
import re
from collections.abc import Callable
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ratelab.echo import AUTH_HEADER, RESPONSE_HEADER
from ratelab.envoy_config.message import build_message
from ratelab.errors import InputError
from ratelab.load.request import LiteralRequest, RequestTemplate, expand_placeholders
from ratelab.scenario.recorded import RecordedTraffic
from ratelab.scenario.units import AnyCase, Duration, Rate, Section

ADDRESS_HEADER, LISTENER_HEADER = "x-ratelab-address", "x-ratelab-listener"
STUB_KEYS = ("jwt", "auth", "response", "seed")
"""The keys of a class that work only in a lab."""
MAX_SEEDED_CLIENTS = 1000
_CLIENT_PLACEHOLDER = re.compile(r"\{(client\}|address\}|choice:)")
ENV_PLACEHOLDER = re.compile(r"\{ ?env: ?(\w+)(?:, stand_in: ([^{}]*))? ?\}")


def _validate_token(name: str) -> str:
    if not re.fullmatch(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+", name):
        raise ValueError(f"{name!r} is not an HTTP token; expected letters, digits and dashes")
    return name


def _validate_header_name(name: str) -> str:
    if name.lower() in ("content-length", "transfer-encoding", "connection"):
        raise ValueError(f"the load generator sets the header {name}. Remove it")
    return _validate_token(name).lower()


def validate_header_value(value: str) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
        raise ValueError("a header value cannot hold a line break or another control character")
    return value.strip(" \t")


def _validate_path(path: str) -> str:
    if not re.fullmatch(r"/[!\"$-~]*", ENV_PLACEHOLDER.sub("env", path)):
        without_query = path.partition("?")[0]  # The query may hold a credential.
        raise ValueError(
            f"{without_query!r} is not a path. Start it with /, and percent-encode spaces, # and non-ASCII"
        )
    return path


def _validate_address(address: str) -> str:
    ip_address(expand_placeholders(address, 0))
    return address


def _parse_body(body: Any) -> Any:
    """YAML parses an unquoted `{env: NAME}` as a mapping."""
    return f"{{env: {body['env']}}}" if isinstance(body, dict) and list(body) == ["env"] else body


class Secret(Section):
    """A value that comes from the environment and is never stored."""

    env: str
    """The name of the environment variable."""
    stand_in: str | None = None
    """Only in a stored scenario: a keyed hash of the value that matches the same routes and rules."""

    def read_value(self) -> str:
        if self.env not in os.environ:
            raise InputError(
                f"${self.env}", "the traffic needs this environment variable, which is not set", "Export it."
            )
        return os.environ[self.env].strip("\r\n")  # A value read from a file often keeps its line break.

    def get_stand_in(self) -> str:
        return f"${self.env}" if self.stand_in is None else self.stand_in


def expand_secrets(text: str, get_value: Callable[[Secret], str], is_path: bool = False) -> str:
    """Replace each `{env: NAME}`. In a path, the value is percent-encoded."""

    def replace(match: re.Match[str]) -> str:
        value = get_value(Secret(env=match[1], stand_in=match[2]))
        return quote(os.fsencode(value), safe="") if is_path else value

    return ENV_PLACEHOLDER.sub(replace, text) if "env:" in text else text


HeaderValue = Annotated[str, AfterValidator(validate_header_value)]


HeaderName = Annotated[str, AfterValidator(_validate_header_name)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(lambda node: build_message({"value": node}).get("value", {}))]


class Jwt(Section):
    claims: JsonObject = {}
    """The payload. `iss` and `aud` default to those of the provider."""
    provider: str | None = None
    """The name of a provider of `jwt_authn`. The default is the first."""


class Auth(Section):
    headers: dict[HeaderName, HeaderValue] = {}
    metadata: JsonObject = {}


class ApiResponse(Section):
    headers: dict[HeaderName, HeaderValue] = {}
    body: str = ""


class TrafficClass(Section):
    """Its text may contain `{client}`, `{address}`, `{choice: a|b}`, `{run}` and `{env: NAME}`."""

    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1
    """The share of the requests, relative to the other classes."""
    method: Annotated[str, AfterValidator(_validate_token), AfterValidator(str.upper)] = "GET"
    """The HTTP method."""
    path: Annotated[str, AfterValidator(_validate_path)] = "/"
    """The path, with the query."""
    headers: dict[HeaderName, HeaderValue | Secret] = {}
    """Request headers by name. A value is a string or `{env: NAME}`."""
    body: Annotated[str, BeforeValidator(_parse_body, json_schema_input_type=str | Secret)] = ""
    """The request body."""
    clients: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    """The number of distinct values of `{client}` and `{address}`."""
    distribution: Annotated[Literal["uniform", "zipf"], AnyCase] = "uniform"
    """How the requests are distributed over the clients: `uniform` or `zipf`."""
    jwt: Jwt | None = None
    """With `envoy`: a token with these `claims`, for `jwt_authn`. `provider` selects one of several."""
    auth: Auth | None = None
    """With `envoy`: the `headers` and `metadata` that `ext_authz` returns."""
    response: ApiResponse | None = None
    """The `headers` and `body` that the API returns, for a cost that comes from the response."""
    address: Annotated[str, AfterValidator(_validate_address)] | None = None
    """With `envoy`: the address that the connection comes from, such as `{address}`. The default is 127.0.0.1."""
    listener: HeaderValue | None = None
    """With `envoy`: a listener's name, or `NAME/N` for its Nth HTTP filter chain."""
    seed: dict[str, Annotated[int, Field(ge=1, lt=2**31)]] = {}
    """By rule, as in `{edge.user: 9990}`: how much of each client's quota is used up before the load."""

    _literals: list[LiteralRequest] = PrivateAttr([])

    @model_validator(mode="after")
    def _validate_seed(self) -> Self:
        if self.seed and self.clients > MAX_SEEDED_CLIENTS:
            raise ValueError(f"clients is {self.clients:,}; with seed, expected at most {MAX_SEEDED_CLIENTS:,}")
        return self

    @property
    def lab_headers(self) -> dict[str, str]:
        """The headers that carry the token, and the settings for the lab's dispatcher and stubs."""
        address = self.address and (
            f"[{self.address}]:1" if ":" in expand_placeholders(self.address, 0) else f"{self.address}:1"
        )
        headers = {
            "authorization": self.jwt and f"Bearer {{jwt:{json.dumps(self.jwt.claims)}:jwt}}",
            AUTH_HEADER: self.auth and json.dumps(self.auth.model_dump()),
            RESPONSE_HEADER: self.response and json.dumps(self.response.model_dump()),
            ADDRESS_HEADER: address,
            LISTENER_HEADER: self.listener,
        }
        return {name: value for name, value in headers.items() if isinstance(value, str)}

    @property
    def has_distinct_clients(self) -> bool:
        """Whether the request differs between clients."""
        texts = (self.path, self.body, *self.headers.values(), *self.lab_headers.values())
        return any(isinstance(text, str) and _CLIENT_PLACEHOLDER.search(text) for text in texts)

    @property
    def has_secrets(self) -> bool:
        """Whether the path or a header depends on an environment variable."""
        return any(
            isinstance(text, Secret) or ENV_PLACEHOLDER.search(text) for text in (self.path, *self.headers.values())
        )

    def read_secrets(self) -> Self:
        """A copy with the values of all environment variables, for sending."""
        headers = {}
        for name, value in self.headers.items():
            text = value.read_value() if isinstance(value, Secret) else expand_secrets(value, Secret.read_value)
            try:
                headers[name] = validate_header_value(text)
            except ValueError as error:
                raise InputError(f"the environment variable of the header {name}", str(error)) from None
        path = expand_secrets(self.path, Secret.read_value, is_path=True)
        body = expand_secrets(self.body, Secret.read_value)
        return self.model_copy(update={"path": path, "headers": headers, "body": body})

    def build_template(self) -> RequestTemplate:
        """The request as it is sent, with the secrets from the environment."""
        resolved = self.read_secrets()
        headers = {name: str(value) for name, value in resolved.headers.items()}
        secrets = {name: headers.pop(name) for name, value in self.headers.items() if isinstance(value, Secret)}
        return RequestTemplate(
            self.method, resolved.path, headers | self.lab_headers, resolved.body, secrets, self._literals
        )

    def replace_requests(self, requests: list[LiteralRequest]) -> Self:
        """A copy whose clients send these recorded requests, which have one method. They are never stored."""
        traffic_class = self.model_copy(update={"method": requests[0].method, "clients": len(requests)})
        traffic_class._literals = requests
        return traffic_class

    def substitute_stand_ins(self) -> Self:
        """A copy for which no environment variable is read."""
        headers = {
            name: value.get_stand_in() if isinstance(value, Secret) else expand_secrets(value, Secret.get_stand_in)
            for name, value in self.headers.items()
        }
        path = expand_secrets(self.path, Secret.get_stand_in, is_path=True)
        body = expand_secrets(self.body, Secret.get_stand_in)
        return self.model_copy(update={"path": path, "headers": headers, "body": body})

    def format_request(self, client: int = 0) -> list[str]:
        """The request line and the headers of one client, without secrets."""
        request = self.substitute_stand_ins()
        lines = [f"{self.method} {request.path}", *(f"{name}: {value}" for name, value in request.headers.items())]
        return [expand_placeholders(line, client) for line in lines]

    def expand_run_id(self, run_id: str) -> Self:
        return self.model_validate_json(self.model_dump_json().replace("{run}", run_id))


class Traffic(RecordedTraffic):
    rate: Rate | None = None
    """The request rate, independent of the responses. Without it, `requests` are sent sequentially."""
    ramp_to: Rate | None = None
    """The rate at the end of `duration`."""
    duration: Duration | None = None
    """The length of the load."""
    requests: Annotated[int, Field(ge=1)] | None = None
    """The number of requests, instead of `duration`."""
    arrivals: Annotated[Literal["constant", "poisson"], AnyCase] = "constant"
    """The spacing of the requests: `constant` or `poisson`."""
    burst: Annotated[int, Field(ge=1, le=10_000)] = 1
    """The number of requests that are sent together. The average rate is unchanged."""
    before_edge: Duration | None = None
    """Start this long before a boundary of the rules' shortest window."""
    spread: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []
    """A weight for each listener. The default is round-robin."""
    timeout: Annotated[Duration, Field(gt=0)] = 5
    """The response timeout."""
    protocol: Annotated[Literal["http1", "http2", "grpc"], AnyCase] = "http1"
    """`http1`, `http2`, or `grpc`, which sends each request as a unary call whose message is the body."""
    workers: Annotated[int, Field(ge=1)] | None = None
    """The number of Locust workers. The default is one on each load host."""
    seed: Annotated[int, Field(ge=0)] = 1
    """The seed of the random arrivals and client choices."""
    mix: Annotated[dict[str, TrafficClass], Field(min_length=1, max_length=1000)]
    """The traffic classes by name, at most 1,000."""

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        if self.is_recorded:
            return self
        if (self.duration is None) == (self.requests is None):
            raise ValueError("expected exactly one of duration and requests")
        if self.rate is None and (self.duration is not None or self.burst > 1 or self.arrivals != "constant"):
            raise ValueError("duration, burst and arrivals need a rate, such as rate: 1000/s")
        if self.ramp_to and not self.duration:
            raise ValueError(f"ramp_to is {self.ramp_to:g}/s, which needs rate and duration")
        if self.spread and not any(self.spread):
            raise ValueError(f"spread is {self.spread}; expected at least one weight above 0")
        if not self.total:
            raise ValueError(f"rate {self.rate:g}/s for duration {self.duration:g}s is 0 requests; expected at least 1")
        return self

    @field_validator("mix")
    @classmethod
    def _convert_to_calls(cls, mix: dict[str, TrafficClass], info: ValidationInfo) -> dict[str, TrafficClass]:
        """Routes and descriptors may depend on the method and the content type that gRPC implies."""
        if info.data.get("protocol") != "grpc":
            return mix
        content_type = {"content-type": "application/grpc"}
        return {
            name: request.model_copy(update={"method": "POST", "headers": content_type | request.headers})
            for name, request in mix.items()
        }

    @property
    def total(self) -> int:
        """The number of planned requests."""
        initial_rate = self.rate or 0
        return self.requests or round((initial_rate + (self.ramp_to or initial_rate)) / 2 * (self.duration or 0))

    @property
    def seconds(self) -> float | None:
        """The length of the schedule. None when the requests are sequential."""
        return self.duration or (self.total / self.rate if self.rate else None)

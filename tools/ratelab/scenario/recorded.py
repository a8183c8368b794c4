"""The keys of `traffic` that take the requests from an access log or a locustfile, instead of `rate` and `mix`."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PrivateAttr, WithJsonSchema, model_validator

from ratelab.scenario.units import Rate, Section
from ratelab.yaml_document import Text, split_location

HTTP_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_KEYS_BY_SOURCE = {"replay": ("speed", "methods", "log_format", "fields"), "locustfile": ("users", "spawn_rate")}


def _resolve_path(value: Any) -> Any:
    """A path is relative to the file that contains it."""
    if not isinstance(value, Text):
        return value
    source, line = split_location(value.where)
    directory = Path(source).parent if line and not source.startswith("--") else Path()
    return str((directory / Path(value).expanduser()).absolute())


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _parse_speed(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch(r"\d*\.?\d+ ?[xX]?", value):
        raise ValueError(f"{value} is not a speed; expected a factor, such as 10x or 0.5x")
    return value.rstrip("xX ") if isinstance(value, str) else value


def _parse_method(value: Any) -> str:
    if (method := str(value).upper()) not in HTTP_METHODS:
        raise ValueError(f"{value} cannot be replayed; expected one of {', '.join(HTTP_METHODS)}")
    return method


_FilePath = Annotated[str, BeforeValidator(_resolve_path)]
_ONE_OR_MORE = BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str])
_Speed = Annotated[
    float,
    Field(gt=0, le=1_000_000),
    BeforeValidator(_parse_speed),
    PlainSerializer(lambda factor: f"{factor:f}".rstrip("0").rstrip(".") + "x"),
    WithJsonSchema({"type": ["string", "number"]}),
]


class RecordedLoad(NamedTuple):
    """What only the process that runs the scenario knows. It is never stored."""

    capture: Any
    """An `envoy.capture.Capture`."""
    schedule: list[tuple[float, int, int]]
    """The offset, the class index and the client of each request to replay."""
    log_start: float | None = None
    """The time in the log at offset 0, if the replay keeps the log's position within each window."""


class RecordedTraffic(Section):
    replay: Annotated[list[_FilePath], Field(min_length=1), _ONE_OR_MORE] | None = None
    """One or more access logs to send with their own timing and clients, instead of `rate` and `mix`."""
    speed: _Speed | None = None
    """With `replay`: how much faster than logged, such as `10x`. The default is `1x`."""
    methods: Annotated[list[Annotated[str, BeforeValidator(_parse_method)]], _ONE_OR_MORE] | None = None
    """With `replay`: the methods to send. The default is all in a lab, and GET and HEAD with `--target`."""
    log_format: str | None = None
    """With `replay`: an Envoy format string. The default is to detect the format."""
    fields: dict[str, str] | None = None
    """With `replay`: the header that each field of the log becomes, as in `{user_id: x-user}`."""
    locustfile: _FilePath | None = None
    """A locustfile to run for `duration`, instead of `rate` and `mix`."""
    users: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """With `locustfile`: the number of users. The default is 1."""
    spawn_rate: Rate | None = None
    """With `locustfile`: how fast the users start. The default is all at once."""
    show_clients: bool | None = None
    """With `replay` or `locustfile`: store client values, not their hashes."""

    _load: RecordedLoad | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.replay and self.locustfile:
            raise ValueError("expected at most one of replay and locustfile")
        for source, keys in _KEYS_BY_SOURCE.items():
            for key in (key for key in keys if getattr(self, key) is not None and not getattr(self, source)):
                raise ValueError(f"{key} needs {source}")
        return self

    @property
    def is_recorded(self) -> bool:
        return bool(self.replay or self.locustfile)

    @property
    def recorded_load(self) -> RecordedLoad | None:
        return self._load

    def replace_load(self, load: RecordedLoad | None, **settings: Any) -> Self:
        traffic = self.model_copy(update=settings)
        traffic._load = load
        return traffic

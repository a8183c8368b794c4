"""Envoy's protobuf messages in their JSON form, with the file and line that each came from."""

import re
from collections.abc import Iterator
from functools import cache
from http import HTTPStatus
from typing import Any, Self

from ratelab.errors import InputError
from ratelab.rules.duration import parse_duration
from ratelab.yaml_document import Text

TYPE_PREFIX = "type.googleapis.com/"
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "y"], True) | dict.fromkeys(["false", "no", "off", "n"], False)
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,17})")
_STATUSES = {status.name.replace("_", ""): status.value for status in HTTPStatus}
# The keys of a map field are the user's, and so is everything inside a Struct.
MAP_FIELDS = {"typed_per_filter_config", "providers", "requirement_map", "policies", "source_codes", "map"}
_STRUCT_FIELDS = {
    "filter_metadata",
    "static_layer",
    "filter_context",
    "json_format",
    "context_extensions",
    "key_values",
}


class Message(dict[str, Any]):
    """Field names are in snake_case. An absent field reads as empty."""

    __slots__ = ("_locations", "where")

    def __init__(self, fields: Any = (), where: str = "", locations: dict[str, str] | None = None) -> None:
        super().__init__(fields)
        self.where, self._locations = where, locations or {}

    @property
    def type_name(self) -> str:
        return str(self.get("@type", "")).removeprefix(TYPE_PREFIX)

    def locate_field(self, key: str) -> str:
        return self._locations.get(key, self.where)

    def get_message(self, *keys: str) -> "Message":
        message = self
        for key in keys:
            message = message._require_message(key, message.get(key, Message(where=message.where)))
        return message

    def get_list(self, key: str) -> list[Any]:
        """Envoy accepts a single value, or nested lists, for a repeated field."""
        items = self.get(key, [])
        if not isinstance(items, list):
            return [items]
        while any(isinstance(item, list) for item in items):
            items = [leaf for item in items for leaf in (item if isinstance(item, list) else [item])]
        return items

    def get_messages(self, key: str) -> list["Message"]:
        return [self._require_message(key, item) for item in self.get_list(key)]

    def get_int(self, key: str, default: int = 0) -> int:
        if not re.fullmatch(r"\d{1,18}", text := str(self.get(key, default)).removesuffix(".0")):
            raise InputError(self.locate_field(key), f"{key} is {text}; expected a non-negative integer")
        return int(text)

    def get_bool(self, key: str, default: bool = False) -> bool:
        return str(self.get(key, default)).lower() == "true"

    def get_seconds(self, key: str, default: float = 0) -> float:
        if isinstance(value := self.get(key), Message):
            return value.get_int("seconds") + value.get_int("nanos") / 1e9
        try:
            return default if value is None else parse_duration(str(value))
        except ValueError as error:
            raise InputError(self.locate_field(key), f"{key}: {error}") from None

    def get_status(self, key: str, default: int) -> int:
        """`{code: 503}` or `{code: ServiceUnavailable}`. Envoy replaces a status below 400 with the default."""
        status = self.get_message(key)
        code = _STATUSES.get(str(status.get("code")).upper()) or status.get_int("code")
        return code if code >= 400 else default

    def iterate_messages(self) -> Iterator["Message"]:
        """This message and all below it. A field that the caller removes is not visited."""
        pending: list[Any] = [self]
        while pending:
            if isinstance(value := pending.pop(), Message):
                yield value
                value = value.values()
            pending += [child for child in reversed(value) if isinstance(child, Message | list)]

    def find_by_type(self, *suffixes: str) -> Iterator["Message"]:
        return (message for message in self.iterate_messages() if message.type_name.endswith(suffixes))

    def copy_deeply(self) -> Self:
        return type(self)({key: _copy_value(value) for key, value in self.items()}, self.where, self._locations)

    def _require_message(self, key: str, value: Any) -> "Message":
        if not isinstance(value, Message):
            cause = f"{key} holds {'a list' if isinstance(value, list) else 'text'}; expected a mapping"
            raise InputError(self.locate_field(key), cause, "Check the indentation.")
        return value


def build_message(fields: dict[str, Any], location: str = "") -> Message:
    """From YAML nodes, which have their own locations, or from plain values."""
    message: Message = _convert_value(fields, location, "message")
    return message


def build_typed_config(type_name: str, **fields: Any) -> Message:
    """`type_name` continues `envoy.extensions.`."""
    return build_message({"@type": f"{TYPE_PREFIX}envoy.extensions.{type_name}", **fields})


def build_extension(name: str, type_name: str, **fields: Any) -> Message:
    """A filter, an access logger or a transport socket."""
    return Message({"name": name, "typed_config": build_typed_config(type_name, **fields)})


def convert_scalar(text: Text) -> Any:
    """As Envoy reads YAML. A fraction stays a string, which protobuf accepts for a number."""
    if not text.plain:
        return str(text)
    return None if text.null else int(text) if _INTEGER.fullmatch(text) else _BOOLEANS.get(text.lower(), str(text))


@cache
def to_snake_case(key: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key) if key.isalnum() else str(key)


def _convert_value(value: Any, location: str, kind: str) -> Any:
    """`kind` is `message`, `map` or `struct`."""
    if isinstance(value, Text):
        return convert_scalar(value)
    if isinstance(value, list):
        return [_convert_value(item, location, kind) for item in value]
    if not isinstance(value, dict) or isinstance(value, Message):
        return value
    location, fields, locations = getattr(value, "where", location), {}, {}
    for key, child in value.items():
        name, child_kind = str(key), "struct" if kind == "struct" else "message"
        if kind == "message":
            name = to_snake_case(key)
            child_kind = "struct" if name in _STRUCT_FIELDS else "map" if name in MAP_FIELDS else "message"
            if name == "value" and not _is_envoy_type(value.get("type_url") or value.get("typeUrl")):
                child_kind = "struct"
        if (converted := _convert_value(child, location, child_kind)) is not None:
            fields[name], locations[name] = converted, getattr(key, "where", location)
    if kind == "message" and _is_envoy_type(fields.get("type_url")) and isinstance(fields.get("value"), Message):
        fields["value"]["@type"] = fields["type_url"]  # A TypedStruct.
        return fields["value"]
    return Message(fields, location, locations)


def _is_envoy_type(type_url: object) -> bool:
    return str(type_url).startswith(f"{TYPE_PREFIX}envoy.")


def _copy_value(value: Any) -> Any:
    if isinstance(value, Message):
        return value.copy_deeply()
    return [_copy_value(item) for item in value] if isinstance(value, list) else value

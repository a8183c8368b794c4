"""The base class of scenario sections, and values with units: `250ms`, `1m30s`, `5,000/s`."""

import re
from contextlib import suppress
from typing import Annotated, Any, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema, model_validator
from pydantic_core import ErrorDetails

from ratelab.errors import InputError
from ratelab.rules.duration import parse_duration
from ratelab.yaml_document import Map, Text, suggest_alternative

_RATE = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+)\s*(k?)\s*/\s*([a-z]+)")


class Section(BaseModel):
    """Unknown keys are errors. Field docstrings are the help in the JSON Schema and in the key reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def validate_key(cls, key: str, location: str) -> None:
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        if key not in valid_keys:
            raise InputError(location, f"unknown key {key}", suggest_alternative(key, valid_keys))

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, node: Any) -> Any:
        if not isinstance(node, Map):
            return node
        for key in node:
            cls.validate_key(key, cast(Text, key).where)
        return {key: value for key, value in node.items() if not (isinstance(value, Text) and value.null)}


def describe_validation_error(error: ErrorDetails) -> str:
    """pydantic's message, without the prefix that cannot follow a key name."""
    return error["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _parse_seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


def _parse_rate(value: object) -> object:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        if match := _RATE.fullmatch(value.strip().lower()):
            number, kilo, unit = match.groups()
            return float(number.replace(",", "")) * (1000 if kilo else 1) / parse_duration(f"1{unit}")
    raise ValueError(f"{value} is not a rate; expected a count per time unit, such as 1000/s or 30/min")


def _serialize_with(unit: str) -> PlainSerializer:
    return PlainSerializer(lambda number: f"{number:.9f}".rstrip("0").rstrip(".") + unit)


_STRING = WithJsonSchema({"type": "string"})
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Duration = Annotated[float, Field(ge=0, le=366 * 86400), BeforeValidator(_parse_seconds), _serialize_with("s"), _STRING]
Rate = Annotated[float, Field(gt=0, le=1_000_000), BeforeValidator(_parse_rate), _serialize_with("/s"), _STRING]

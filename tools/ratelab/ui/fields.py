"""Validation of form fields. The page prefixes each message with the field's visible label."""

import re

from pydantic import BeforeValidator


def require_integer(minimum: int, maximum: int) -> BeforeValidator:
    def parse_integer(value: object) -> int:
        text = str(value).strip()
        if not (re.fullmatch(r"[0-9]{1,18}", text) and minimum <= int(text) <= maximum):
            raise ValueError(f"{text!r} is invalid; expected an integer from {minimum} to {maximum}")
        return int(text)

    return BeforeValidator(parse_integer)

"""Reads typed values from environment variables."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias, TypeVar

from ratelab.errors import InputError
from ratelab.rules.duration import parse_duration

Address: TypeAlias = tuple[str, int] | str  # a host and port, or the path of a unix socket
_T = TypeVar("_T")

_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")


class EnvironmentReader:
    """Reads typed variables. An empty variable counts as unset."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = variables

    def get_text(self, name: str, default: str = "") -> str:
        return self.variables.get(name) or default

    def get_value(
        self, name: str, default: str, convert: Callable[[str], _T], is_valid: Callable[[_T], bool], fix: str
    ) -> _T:
        text = self.get_text(name, default).strip()
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise InputError(name, f"{text} is not supported", fix)

    def get_choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        return self.get_value(name, choices[0], str.lower, choices.__contains__, f"Use one of: {', '.join(choices)}.")

    def get_flag(self, name: str, default: bool = False) -> bool:
        return (
            self.get_value(name, str(default), str.lower, (_TRUE + _FALSE).__contains__, "Use true or false.") in _TRUE
        )

    def get_integer(self, name: str, default: int, minimum: int, maximum: int = 2**40) -> int:
        fix = f"Use a whole number from {minimum} to {maximum}."
        return self.get_value(name, str(default), int, lambda number: minimum <= number <= maximum, fix)

    def get_duration(self, name: str, default: str, if_zero: float | None = None) -> float:
        """Seconds. Zero is valid only with `if_zero`, which replaces it."""

        def convert(text: str) -> float:
            return seconds if (seconds := parse_duration(text)) or if_zero is None else if_zero

        def is_valid(seconds: float) -> bool:
            return seconds >= 0.001 or seconds == if_zero

        return self.get_value(name, default, convert, is_valid, "Use 1ms or more, with its unit.")

    def get_mapping(self, name: str, separator: str) -> dict[str, str]:
        """Comma-separated pairs. The error omits the value, which may be a credential."""
        pairs = [item.strip().partition(separator) for item in self.get_text(name).split(",") if item.strip()]
        if not all(key and found_separator for key, found_separator, _ in pairs):
            raise InputError(name, "is not a list of pairs", f"Write it as a{separator}1,b{separator}2")
        return {key: value for key, _, value in pairs}

    def get_listener(self, prefix: str, port: int) -> tuple[str, int]:
        return self.get_text(f"{prefix}HOST", "127.0.0.1").strip("[]"), self.get_integer(
            f"{prefix}PORT", port, 1, 65535
        )

    def get_file(self, name: str) -> Path:
        path = Path(self.get_text(name))
        try:
            path.read_bytes()
        except OSError as error:
            raise InputError(name, f"{path} cannot be read: {error.strerror}", "Name a PEM file.") from None
        return path


def parse_address(name: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(name, f"{text} is not an address", "Write it as host:port")
    return host.strip("[]") or "127.0.0.1", int(port)


def format_address(address: Address) -> str:
    return address if isinstance(address, str) else f"{address[0]}:{address[1]}"

"""The formats of a log line: an Envoy format string, JSON and CSV."""

import csv
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import polars as pl

from ratelab.logs.fields import FORWARDED_FOR
from ratelab.logs.times import convert_time_format

_REQUEST_LINE = '"%REQ(:METHOD)% %REQ(X-ENVOY-ORIGINAL-PATH?:PATH)% %PROTOCOL%" %RESPONSE_CODE%'
_ENVOY_TAIL = (
    '%BYTES_RECEIVED% %BYTES_SENT% %DURATION% %RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% "%REQ(X-FORWARDED-FOR)%" '
    '"%REQ(USER-AGENT)%" "%REQ(X-REQUEST-ID)%" "%REQ(:AUTHORITY)%" "%UPSTREAM_HOST%"'
)
_COMMON = f"%REMOTE_ADDR% %IDENT% %REMOTE_USER% [%START_TIME(%d/%b/%Y:%H:%M:%S %z)%] {_REQUEST_LINE} %BYTES_SENT%"
_COMBINED = f'{_COMMON} "%REQ(REFERER)%" "%REQ(USER-AGENT)%"'
STANDARD_FORMATS = (
    f"[%START_TIME%] {_REQUEST_LINE} %RESPONSE_FLAGS% {_ENVOY_TAIL}",
    f"[%START_TIME%] {_REQUEST_LINE} %RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS% %CONNECTION_TERMINATION_DETAILS% "
    f'"%UPSTREAM_TRANSPORT_FAILURE_REASON%" {_ENVOY_TAIL} %UPSTREAM_CLUSTER% %UPSTREAM_LOCAL_ADDRESS% '
    "%DOWNSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_REMOTE_ADDRESS% %REQUESTED_SERVER_NAME% %ROUTE_NAME%",
    f'{_COMBINED} "%REQ(X-FORWARDED-FOR)%"',
    _COMBINED,
    _COMMON,
)
"""Envoy's default, Istio's, nginx's packaged `main`, and the combined and common formats of nginx and Apache."""

_OPERATOR = re.compile(r"%([A-Z][A-Z_0-9]*)(?:\((.*?)\))?(?::\d+)?%")
_HEADER_OPERATORS = ("REQ", "REQUEST_HEADER", "REQ_WITHOUT_QUERY")


class LineFormat(ABC):
    columns: list[str]
    time_format: str | None = None

    @abstractmethod
    def extract_columns(self, lines: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
        """One row of strings for each line. The row of a line in another format is null."""


class TextFormat(LineFormat):
    def __init__(self, format_string: str) -> None:
        text = format_string.rstrip("\r\n").removesuffix(r"\n")
        operators = list(_OPERATOR.finditer(text))
        self.columns = [_name_column(operator) for operator in operators]
        self.time_format = _find_time_format(text)
        self._literals = [literal.replace("%%", "%") for literal in _OPERATOR.split(text)[::3]]
        self._patterns = [
            _build_value_pattern(operator, literal[:1])
            for operator, literal in zip(operators, self._literals[1:], strict=True)
        ]

    def extract_columns(self, lines: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
        frame = _extract_groups(lines, self._build_regex(self._patterns, columns), columns)
        if len(unmatched := frame.to_series().is_null().arg_true()):
            # Envoy does not escape a quote in a value. A pattern that allows one is several times slower.
            patterns = [".*?" if pattern == '[^"]*' else pattern for pattern in self._patterns]
            retried = _extract_groups(lines[unmatched], self._build_regex(patterns, columns), columns)
            frame = replace_rows(frame, unmatched, retried)
        return frame

    def _build_regex(self, patterns: list[str], columns: Sequence[str]) -> str:
        regex = "^" + pl.escape_regex(self._literals[0])
        for pattern, literal in zip(_name_groups(patterns, self.columns, columns), self._literals[1:], strict=True):
            regex += pattern + pl.escape_regex(literal)
        return regex


class CsvFormat(LineFormat):
    """A value cannot span lines, as no part of a request can."""

    def __init__(self, header: str) -> None:
        self._separator = max(",;\t", key=header.count)
        self.columns = next(
            csv.reader([header[: csv.field_size_limit()].replace("\r", "")], delimiter=self._separator), []
        )

    def extract_columns(self, lines: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
        value = f'(?:"(?:[^"]|"")*"|[^"{self._separator}][^{self._separator}]*|)'
        regex = self._separator.join(_name_groups([value] * len(self.columns), self.columns, columns))
        unquoted = pl.all().str.strip_prefix('"').str.strip_suffix('"').str.replace_all('""', '"', literal=True)
        frame = _extract_groups(lines, f"^{regex}$", columns)
        return frame.select(pl.when(pl.all().str.starts_with('"')).then(unquoted).otherwise(pl.all().str.strip_chars()))


class JsonFormat(LineFormat):
    """A nested key is named by its dotted path."""

    def __init__(self, sample: pl.Series, json_format: Mapping[str, Any]) -> None:
        """`json_format` is Envoy's setting. A key whose value is one operator is also named after that operator."""
        self._paths: dict[str, tuple[str, ...]] = {}
        for line in sample.filter(sample.str.starts_with("{")):
            with suppress(ValueError, RecursionError):
                self._paths |= {".".join(path): path for path, _ in _iterate_leaves(json.loads(line))}
        for path, value in _iterate_leaves(json_format):
            if ".".join(path) in self._paths and (operator := _OPERATOR.fullmatch(str(value))):
                self._paths[_name_column(operator)] = path
                self.time_format = self.time_format or _find_time_format(value)
        self.columns = list(self._paths)

    def extract_columns(self, lines: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
        objects = lines.set(~(lines.str.starts_with("{") & lines.str.strip_chars_end().str.ends_with("}")), None)
        return pl.DataFrame({column: self._extract_value(objects, self._paths[column]) for column in columns})

    def _extract_value(self, objects: pl.Series, path: tuple[str, ...]) -> pl.Series:
        """A regex finds a plain string under a unique key ten times faster than the parser, which does the rest."""
        json_path = "$" + "".join(f"[{json.dumps(key, ensure_ascii=False)}]" for key in path)
        if any(other[-1] == path[-1] and other != path for other in self._paths.values()):
            return objects.str.json_path_match(json_path)
        name = f'"{path[-1]}":'
        key = f"{pl.escape_regex(name)} ?"
        members = objects.str.extract(rf'{key}"[^"\\]*"', 0)  # A capture group would double the time.
        values = members.str.strip_prefix(name).str.strip_prefix(" ").str.strip_prefix('"').str.strip_suffix('"')
        missing = values.is_null().arg_true()
        others = missing.filter(~objects[missing].str.contains(f"{key}null"))
        return values.scatter(others, objects[others].str.json_path_match(json_path)) if len(others) else values


def parse_format(text: str, sample: pl.Series) -> LineFormat:
    """`text` is an Envoy format string, or a `json_format` as JSON."""
    with suppress(ValueError):
        if isinstance(json_format := json.loads(text), dict):
            return JsonFormat(sample, json_format)
    return TextFormat(text)


def replace_rows(frame: pl.DataFrame, indexes: pl.Series, rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column.scatter(indexes, rows[column.name]) for column in frame])


def _name_column(operator: re.Match[str]) -> str:
    name, argument = operator[1], (operator[2] or "").lower()
    if name in _HEADER_OPERATORS:
        return min(argument.split("?"), key=lambda header: not header.startswith(":"))
    return name.lower() if name in ("START_TIME", "PATH") or not argument else f"{name.lower()}({argument})"


def _find_time_format(text: str) -> str | None:
    formats = (argument for name, argument in _OPERATOR.findall(text) if name == "START_TIME" and argument)
    return next(map(convert_time_format, formats), None)


def _build_value_pattern(operator: re.Match[str], delimiter: str) -> str:
    """A value ends at the first character of the literal text that follows it."""
    if not delimiter:
        return ".*"
    escaped = pl.escape_regex(delimiter)
    value = f"[^{escaped}]*"
    if operator[1] == "START_TIME":
        example = datetime.now(UTC).strftime(operator[2] or "%Y-%m-%dT%H:%M:%S.000Z")
        return escaped.join([value] * (1 + example.count(delimiter)))
    if delimiter == " " and _name_column(operator) == FORWARDED_FOR:
        return f"(?:[^ ]*, )*{value}"
    return value


def _name_groups(patterns: list[str], columns: list[str], selected: Sequence[str]) -> list[str]:
    """Capture only the first occurrence of each selected column."""
    groups = {columns.index(column): number for number, column in enumerate(selected)}
    return [
        f"(?P<g{groups[index]}>{pattern})" if index in groups else pattern for index, pattern in enumerate(patterns)
    ]


def _extract_groups(lines: pl.Series, regex: str, columns: Sequence[str]) -> pl.DataFrame:
    groups = lines.str.extract_groups(regex)
    return pl.DataFrame({column: groups.struct.field(f"g{number}") for number, column in enumerate(columns)})


def _iterate_leaves(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(node, Mapping):
        yield path, node
        return
    for key, child in node.items():
        yield from _iterate_leaves(child, (*path, key))

"""Reads one log file in blocks, whatever its compression and format."""

import codecs
import gzip
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import polars as pl

from ratelab.errors import InputError
from ratelab.formatting import sanitize_text, truncate_text
from ratelab.logs.fields import TIME, map_fields
from ratelab.logs.formats import STANDARD_FORMATS, CsvFormat, JsonFormat, LineFormat, parse_format, replace_rows
from ratelab.logs.times import parse_times

# Unlike the zstandard package, this reports a truncated file.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_SIZE = 8 * 2**20
SAMPLE_SIZE = 2**18
"""The format is detected in this many bytes."""
MAX_LINE_LENGTH = 2**20
PARQUET_BATCH_SIZE = 100_000
# `kubectl logs --prefix`, `--timestamps`, and the stream and tag in a container runtime's file.
_CONTAINER_PREFIX = r"^(?:\[pod/[^\]]+\] )?(?:\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) F )?)?"


class LogOptions(NamedTuple):
    log_format: str | None = None
    renames: Mapping[str, str] = {}
    """The header of a column."""
    configured_formats: Sequence[str] = ()
    """Those of an Envoy config, which are preferred to the standard formats."""
    trusted_hop_count: int = 0
    """The entries of x-forwarded-for that come after the client's."""


class Block(NamedTuple):
    requests: pl.DataFrame
    """One row for each line. `time` is null if the line is blank or unparsable."""
    unparsed: pl.DataFrame
    """The `index` in the block and the `text` of each unparsable line."""


class LogFile(ABC):
    path: Path
    fields: dict[str, str]
    """The column of each field."""

    @abstractmethod
    def iterate_tasks(self, fields: Sequence[str]) -> Iterator[Callable[[], Block]]:
        """Yield a function for each block, which parses the time and `fields` and may run in any thread."""


def open_log_file(path: Path, options: LogOptions) -> LogFile:
    blocks = _read_blocks(path)
    first_block = next(blocks).removeprefix(codecs.BOM_UTF8)
    return (
        _ParquetFile(path, options)
        if first_block.startswith(b"PAR1")
        else _TextFile(path, first_block, blocks, options)
    )


class _TextFile(LogFile):
    def __init__(self, path: Path, first_block: bytes, blocks: Iterator[bytes], options: LogOptions) -> None:
        self.path, self._first_block, self._blocks = path, first_block, blocks
        lines = _split_lines(first_block)
        self.fields = {}
        if (sample := lines.filter(lines != "")).is_empty():
            return
        parsers = [_LineParser(line_format, options.renames) for line_format in _list_formats(sample, options)]
        self._parser = max(parsers, key=lambda parser: parser.count_parsed(sample))
        self.fields = self._parser.fields
        if not self._parser.count_parsed(sample):
            raise _explain_unknown_format(path, sample, options)
        self._header = sample[0] if isinstance(self._parser.line_format, CsvFormat) else ""

    def iterate_tasks(self, fields: Sequence[str]) -> Iterator[Callable[[], Block]]:
        for block in chain([self._first_block], self._blocks):
            yield partial(self._parse_block, block, fields)

    def _parse_block(self, block: bytes, fields: Sequence[str]) -> Block:
        lines = _split_lines(block)
        requests = self._parser.parse_lines(lines, fields)
        unparsed = pl.DataFrame({"text": lines}).with_row_index().filter(requests[TIME].is_null())
        is_request = pl.col("text").str.contains(r"[^\s,;]") & (pl.col("text") != self._header)
        return Block(requests, unparsed.filter(is_request))


class _ParquetFile(LogFile):
    def __init__(self, path: Path, options: LogOptions) -> None:
        self.path = path
        try:
            self._scan = pl.scan_parquet(path, glob=False)
            schema = self._scan.collect_schema()
        except pl.exceptions.PolarsError:
            raise InputError(path, "is not a valid Parquet file", "Export it again, without gzip or zstd.") from None
        columns = [name for name, dtype in schema.items() if not dtype.is_nested()]
        self.fields = map_fields(columns, options.renames)
        if TIME not in self.fields:
            raise _explain_missing_time(path, columns)

    def iterate_tasks(self, fields: Sequence[str]) -> Iterator[Callable[[], Block]]:
        columns = {field: pl.col(self.fields[field]).cast(pl.String) for field in fields}
        query = self._scan.select(pl.col(self.fields[TIME]).alias(TIME), **columns)
        for offset in range(0, query.select(pl.len()).collect().item(), PARQUET_BATCH_SIZE):
            yield partial(self._read_rows, query.slice(offset, PARQUET_BATCH_SIZE))

    def _read_rows(self, query: pl.LazyFrame) -> Block:
        rows = query.collect()
        values = rows[TIME]
        times = values.dt.epoch("us") if values.dtype == pl.Datetime else parse_times(values.cast(pl.String))
        unparsed = pl.DataFrame({"text": values}).with_row_index().filter(times.is_null())
        return Block(rows.with_columns(times.alias(TIME)), unparsed.cast({"text": pl.String}).fill_null("no time"))


class _LineParser:
    def __init__(self, line_format: LineFormat, renames: Mapping[str, str]) -> None:
        self.line_format, self.fields = line_format, map_fields(line_format.columns, renames)

    def count_parsed(self, lines: pl.Series) -> int:
        return self.parse_lines(lines, [])[TIME].count() if TIME in self.fields else 0

    def parse_lines(self, lines: pl.Series, fields: Sequence[str]) -> pl.DataFrame:
        requests = self._parse_bare_lines(lines, fields)
        for pattern in (r"^\[pod/[^\]]+\] ", _CONTAINER_PREFIX):  # A line of the log itself may start with a time.
            if len(unparsed := requests[TIME].is_null().arg_true()):
                retried = self._parse_bare_lines(lines[unparsed].str.replace(pattern, ""), fields)
                requests = replace_rows(requests, unparsed, retried)
        return requests

    def _parse_bare_lines(self, lines: pl.Series, fields: Sequence[str]) -> pl.DataFrame:
        columns = list(dict.fromkeys(self.fields[field] for field in (TIME, *fields)))
        frame = self.line_format.extract_columns(lines, columns)
        times = parse_times(frame[self.fields[TIME]], self.line_format.time_format)
        return pl.DataFrame({TIME: times} | {field: frame[self.fields[field]] for field in fields})


def _list_formats(sample: pl.Series, options: LogOptions) -> list[LineFormat]:
    bare_lines = sample.str.replace(_CONTAINER_PREFIX, "")
    if options.log_format:
        return [parse_format(options.log_format, bare_lines)]
    texts = [*options.configured_formats, *STANDARD_FORMATS]
    return [*(parse_format(text, bare_lines) for text in texts), JsonFormat(bare_lines, {}), CsvFormat(sample[0])]


def _explain_unknown_format(path: Path, sample: pl.Series, options: LogOptions) -> InputError:
    first_line = truncate_text(sanitize_text(sample[0]), 200)
    if options.log_format:
        fix = f"It needs %START_TIME%, and must match from the start of a line: {first_line}"
        return InputError("--log-format", f"matches no line at the start of {path}", fix)
    if columns := JsonFormat(sample.str.replace(_CONTAINER_PREFIX, ""), {}).columns:
        return _explain_missing_time(path, columns)
    fix = "Give its Envoy format string with --log-format, or name the time column of a CSV with --field COLUMN=time."
    return InputError(f"{path}:1", f"is in no known log format: {first_line}", fix)


def _explain_missing_time(path: Path, columns: list[str]) -> InputError:
    fix = f"Name an ISO 8601 or Unix time with --field NAME=time. The fields are {sanitize_text(', '.join(columns))}."
    return InputError(path, "has no field that is known to be the time", fix)


def _split_lines(block: bytes) -> pl.Series:
    text = block if block.isascii() else block.decode(errors="replace").encode()
    # Polars would decompress a block that starts with the magic number of zlib, such as `x^`.
    return pl.read_lines(b"\n" + text).to_series()[1:]


def _read_blocks(path: Path) -> Iterator[bytes]:
    """Each block ends with a complete line. The file is read once, so it may be a pipe."""
    try:
        with path.open("rb") as file:
            remainder = b""
            for data in _decompress_file(file):
                data = data if b"\n" in data else data.replace(b"\r", b"\n")
                if end := data.rfind(b"\n") + 1:
                    yield remainder + memoryview(data)[:end]
                    remainder = b""
                if len(remainder := remainder + data[end:]) > MAX_LINE_LENGTH:
                    raise InputError(path, "has a line of more than 1 MiB", "Write one request on each line.")
            yield remainder
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(path, f"cannot be read: {cause}", "Name a complete log file.") from None


def _decompress_file(file: BufferedReader) -> Iterator[bytes]:
    magic, stream = file.peek(4), cast(BinaryIO, file)
    if magic.startswith(b"\x1f\x8b"):
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=file))
    elif magic.startswith(b"\x28\xb5\x2f\xfd"):
        stream = cast(BinaryIO, zstd.ZstdFile(file))
    yield stream.read(SAMPLE_SIZE)
    yield from iter(partial(stream.read, BLOCK_SIZE), b"")

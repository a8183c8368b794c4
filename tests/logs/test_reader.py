"""Reading access logs: each format, compression, order and bad lines."""

import gzip
import json
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.errors import InputError
from ratelab.logs import external_sort
from ratelab.logs.external_sort import ExternalSort
from ratelab.logs.fields import extract_address
from ratelab.logs.files import LogOptions, zstd
from ratelab.logs.reader import LogReader
from support.access_logs import LINE_FORMATS, START, write_log

FIELDS = [":method", ":path", "remote-address"]
COLUMNS = {"method": ["GET", "POST"], "path": ["/a?b=1", "/c"], "address": ["203.0.113.1", "203.0.113.2"]}
EXPECTED_ROWS = [(1, "POST", "/c", "203.0.113.2"), (2, "GET", "/a?b=1", "203.0.113.1")]


def read_rows(*paths, fields=FIELDS, **options):
    """Each row starts with the seconds since START."""
    requests = pl.concat(LogReader(paths, LogOptions(**options)).read_requests(fields).chunks)
    return requests.select(pl.col("time") - START * 10**6, *fields).with_columns(pl.col("time") / 10**6).rows()


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "access.log"


@pytest.mark.parametrize("line_format", LINE_FORMATS)
@pytest.mark.parametrize("prefix", ["", "[pod/envoy-7d9/envoy] 2026-03-01T10:00:00.123456789Z "])
def test_standard_formats(log_path, line_format, prefix):
    assert read_rows(write_log(log_path, prefix + LINE_FORMATS[line_format], [2, 1], **COLUMNS)) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "convert",
    [
        gzip.compress,
        lambda content: b"".join(map(zstd.compress, content.splitlines(keepends=True))),
        lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"),
        lambda content: content.replace(b"\n", b"\r"),
        lambda content: content.rstrip().replace(b"Mozilla", b'a "quoted" \xff name'),
    ],
    ids=["gzip", "zstd frames", "windows", "carriage returns", "unescaped text"],
)
def test_encodings(log_path, convert):
    log_path.write_bytes(convert(write_log(log_path, "envoy", [2, 1], **COLUMNS).read_bytes()))
    assert read_rows(log_path) == EXPECTED_ROWS


@pytest.mark.parametrize("separator", [",", ";", "\t", "parquet"])
def test_tables(log_path, separator):
    times = [datetime.fromtimestamp(START + second, UTC) for second in (2, 1)]
    table = pl.DataFrame(
        {"Timestamp": times, "Client_IP": COLUMNS["address"], "note": 'a, "b"; c', "user_id": [7, None]}
    )
    if separator == "parquet":
        table.write_parquet(log_path)
    else:
        table.write_csv(log_path, separator=separator)
    assert read_rows(log_path, fields=["remote-address", "x-user", "note"], renames={"user_id": "X-User"}) == [
        (1, "203.0.113.2", None, 'a, "b"; c'),
        (2, "203.0.113.1", "7", 'a, "b"; c'),
    ]


def test_json_values_of_any_type_and_depth(log_path):
    lines = [
        {"ts": START + 1.5, "user": 'a"é', "request": {"user": "other", "plan": "free"}},
        {"ts": (START + 2) * 1000, "user": 7, "request": {"plan": "\\"}},
    ]
    log_path.write_text("\n".join(map(json.dumps, lines)))
    assert read_rows(log_path, fields=["user", "request.plan"]) == [(1.5, 'a"é', "free"), (2, "7", "\\")]


@pytest.mark.parametrize(
    ("log_format", "line"),
    [
        (
            r"%START_TIME(%Y/%m/%d %H:%M:%S.%3f)% %REQ(X-FORWARDED-FOR)% u=%REQ(X-USER):20%\n",
            "2026/01/01 00:00:01.250 1.1.1.1, 2.2.2.2 u=a b",
        ),
        ("%START_TIME(%s.%3f)%|%DOWNSTREAM_REMOTE_ADDRESS%|%REQUEST_HEADER(x-user)%", f"{START + 1.25}|2.2.2.2:80|a b"),
        (
            '{"at": "%START_TIME%", "peer": "%DOWNSTREAM_REMOTE_ADDRESS%", "who": "%REQ(X-USER)%"}',
            '{"at":"2026-01-01T01:00:01.250+01:00","peer":"2.2.2.2:80","who":"a b"}',
        ),
    ],
)
def test_format_strings(log_path, log_format, line):
    log_path.write_text(line)
    assert read_rows(log_path, fields=["remote-address", "x-user"], log_format=log_format) == [(1.25, "2.2.2.2", "a b")]


def test_addresses_lose_their_port_and_untrusted_hops():
    values = pl.Series(
        ["1.1.1.1:80", "[2001:db8::1]:80", "2001:db8::1", "::1", "9.9.9.9, 1.1.1.1", "::ffff:1.1.1.1", None]
    )
    expected = ["1.1.1.1", "2001:db8::1", "2001:db8::1", "::1", "1.1.1.1", "::ffff:1.1.1.1", None]
    assert extract_address(values).to_list() == expected


def test_several_files_are_merged_and_a_repeated_one_is_read_once(tmp_path):
    (empty := tmp_path / "empty").touch()
    paths = write_log(tmp_path / "a", "combined", [3, 1]), write_log(tmp_path / "b", "contour", [2])
    assert read_rows(*paths, empty, paths[0], fields=[]) == [(1,), (2,), (3,)]


def test_unparsable_lines_are_numbered_across_blocks_and_tolerated_up_to_one_percent(log_path):
    def append_text(text):
        with log_path.open("a") as file:
            file.write(text)

    write_log(log_path, "envoy", range(1980))
    append_text("\n" + "not a request\n" * 20)
    summary = LogReader([log_path], LogOptions()).read_requests([]).summary
    assert (summary.request_count, summary.unparsed_count) == (1980, 20)
    assert str(summary.unparsed_lines[0]) == f"{log_path}:1982: not a request"
    append_text("one more\n")
    with pytest.raises(InputError, match=r"(?s)21 of 2,001 lines cannot be parsed.*access.log:1982"):
        read_rows(log_path)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"hello\n", {}, "access.log:1: is in no known log format: hello"),
        (b'{"when": 1}\n', {}, "--field NAME=time. The fields are when"),
        (b"hello\n", {"log_format": "[%START_TIME%]"}, "--log-format: matches no line"),
        (b"time,a\n2026-01-01T00:00:00Z,1\n", {"renames": {"b": "x-b"}}, "the log has no field b"),
        (gzip.compress(bytes(range(256)))[:-20], {}, "cannot be read"),
        (zstd.compress(bytes(range(256)))[:-20], {}, "cannot be read"),
        (b"PAR1 torn", {}, "is not a valid Parquet file"),
        (b"x" * 2**21, {}, "a line of more than 1 MiB"),
    ],
    ids=range(9),
)
def test_bad_input_gets_a_message(log_path, content, options, message):
    log_path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(log_path, **options)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 20), max_size=12), max_size=6))
def test_external_sort_is_a_stable_sort(batches):
    rows = pl.DataFrame(
        {"key": pl.Series([key for batch in batches for key in batch], dtype=pl.Int64)}
    ).with_row_index()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(external_sort, "CHUNK_SIZE", 6)
        patch.setattr(external_sort, "_SAMPLE_INTERVAL", 2)
        sorter, offset = ExternalSort("key"), 0
        for batch in batches:
            sorter.add_rows(rows.slice(offset, len(batch)))
            offset += len(batch)
        chunks = list(sorter)
    assert [row for chunk in chunks for row in chunk.rows()] == sorted(rows.rows(), key=lambda row: row[1])
    assert sum(chunk["key"].n_unique() for chunk in chunks) == rows["key"].n_unique()

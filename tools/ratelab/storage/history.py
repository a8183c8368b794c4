"""`history.parquet`: one row for each planned request, merged from the workers' records and Envoy's access logs."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from ratelab.errors import InputError
from ratelab.load.record import ABSENT, ResponseMarker
from ratelab.outcomes import OUTCOMES, Reason
from ratelab.storage.access_log import AccessLog
from ratelab.storage.arrays import IntArray
from ratelab.storage.classification import OUTCOME_INDEX, ResponseClassifier, calibrate_classifier, has_marker
from ratelab.storage.client_index import ClientIndex
from ratelab.storage.recording import ROW, Recording, Rows
from ratelab.storage.result import Check
from ratelab.storage.run_directory import RunDirectory, WorkerRecord

VIOLATIONS_FILE = "violations.csv"
_CACHE_SIZED_ROWS = 50_000  # Columns are read out of packed rows, which is fast only while they fit the CPU cache.
_COLUMNS_SINCE_FORMAT_1 = {
    "window_seconds": pl.UInt32,
    "response_flags": pl.String,
    "response_code_details": pl.String,
    "skipped_filters": pl.UInt16,
    "connection": pl.UInt32,
}


def scan_history(path: Path) -> pl.LazyFrame:
    """Columns that the release which wrote the file did not have are null."""
    try:
        stored = pl.read_parquet_schema(path)
    except pl.exceptions.PolarsError:
        raise InputError(path, "is not a valid Parquet file", "Restore it, or run again.") from None
    missing = {name: pl.lit(None, dtype) for name, dtype in _COLUMNS_SINCE_FORMAT_1.items() if name not in stored}
    return pl.scan_parquet(path).with_columns(**missing)


def merge_records(directory: RunDirectory, clients: ClientIndex) -> None:
    """Write the history. The records are deleted only once it is complete."""
    manifest = directory.read_manifest()
    recording = Recording(directory.load) if (directory.load / "load.json").exists() else None
    if recording:
        manifest.start = recording.start
        manifest.workers = [WorkerRecord.model_validate(worker, from_attributes=True) for worker in recording.workers]
        directory.write_manifest(manifest)
    proxy_names = [proxy.name for proxy in manifest.get_services("envoy")]
    log_paths = [path for path in map(directory.get_access_log_path, proxy_names) if path.exists()]
    access_log = AccessLog(log_paths, clients.scenario.traffic.total, has_filter_columns=bool(clients.scenario.envoy))
    classifier, fail_open_count = ResponseClassifier(clients, access_log), _count_fail_opens(directory)
    if manifest.is_external and recording:
        classifier = calibrate_classifier(clients, recording, fail_open_count)
    elif fail_open_count == 0:
        classifier.has_limit_headers = np.zeros(len(clients.scenario.traffic.mix), np.bool_)
    policies = {code: _parse_policy(text) for code, text in recording.policies.items()} if recording else {}
    names, lengths = ({code: policy[field] for code, policy in policies.items()} for field in (0, 1))

    def build_frame(rows: Rows) -> pl.DataFrame:
        (reasons, skipped_filters), policy = classifier.classify_rows(rows), pl.Series(rows["policy"].copy())
        columns = {
            "planned": _convert_times(np.round(rows["planned"] * 1e6)),
            "sent": _convert_times(np.floor(rows["sent"] * 1e6)),
            "answered": _convert_times(np.ceil(rows["answered"] * 1e6)),
            "proxy": _convert_codes(rows["proxy"], proxy_names),
            "class": _convert_codes(rows["class"], list(clients.scenario.traffic.mix)),
            "client": rows["client"].copy(),
            "status": _convert_optional(rows["status"], 0).cast(pl.UInt16),
            "outcome": _convert_codes(OUTCOME_INDEX[reasons], list(OUTCOMES)),
            "reason": _convert_codes(reasons, [reason.name.lower() for reason in Reason]),
            "reached_api": has_marker(rows["flags"], ResponseMarker.UPSTREAM),
            **{name: _convert_optional(rows[name], ABSENT) for name in ("limit", "remaining", "reset")},
            "window": policy.replace_strict(names, default=None, return_dtype=pl.String),
            "window_seconds": policy.replace_strict(lengths, default=None, return_dtype=pl.UInt32),
            "skipped_filters": skipped_filters,
            "connection": access_log.connections[rows["number"]],
        }
        return pl.DataFrame(columns).hstack(access_log.entries[access_log.codes[rows["number"]].astype(np.uint32)])

    def generate_frames(*_: object) -> Iterator[pl.DataFrame]:
        for rows in recording.iterate_chunks() if recording else ():
            yield from map(build_frame, np.array_split(rows, len(rows) // _CACHE_SIZED_ROWS + 1))

    temporary_path = directory.history.with_suffix(".new")
    frames = register_io_source(generate_frames, schema=build_frame(np.empty(0, ROW)).schema)
    frames.sink_parquet(temporary_path, compression="lz4")
    temporary_path.replace(directory.history)
    for path in [*directory.load.glob("*.records"), *log_paths]:
        path.unlink()


def write_violations(directory: RunDirectory, checks: list[Check]) -> None:
    """List every request that a check names. A run without any has no such file."""
    named_rows = [
        pl.DataFrame({"row": pl.Series(np.asarray(check.rows, np.uint32))}).select(check=pl.lit(check.name), row="row")
        for check in checks
        if len(check.rows)
    ]
    if named_rows:
        history = scan_history(directory.history).with_row_index("row")
        pl.concat(named_rows).lazy().join(history, "row").sort("check", "sent").sink_csv(
            directory.path / VIOLATIONS_FILE
        )


def _count_fail_opens(directory: RunDirectory) -> int | None:
    """By Envoy's statistics. None unless they cover every proxy for the whole load."""
    snapshots = directory.snapshots
    if not snapshots or not snapshots[-1].final or any(event.fault is not None for event in directory.events):
        return None
    before, after = snapshots[0].envoys, snapshots[-1].envoys
    if not before or before.keys() != after.keys():
        return None
    return sum(after[name].failed_open - before[name].failed_open for name in before)


def _parse_policy(header: str) -> tuple[str | None, int | None]:
    """The name and length of the window with the leading limit: `burst` and 1 in `3, 3;w=1;name="burst"`."""
    limit = re.escape(header.partition(",")[0])
    names = re.findall(rf',\s*{limit};[^,]*name="([^"]*)"', header)
    lengths = set(re.findall(rf",\s*{limit};w=(\d{{1,9}})\b", header))
    return names[-1] if names else None, int(lengths.pop()) if len(lengths) == 1 else None


def _convert_times(microseconds: np.ndarray) -> pl.Series:
    return pl.Series(microseconds, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("us", "UTC"))


def _convert_codes(codes: IntArray, names: list[str]) -> pl.Series:
    return pl.Series(names, dtype=pl.Enum(names)).gather(codes.astype(np.uint32))


def _convert_optional(values: IntArray, null_value: int) -> pl.Series:
    return pl.select(pl.when(pl.Series(values != null_value)).then(pl.Series(values.astype(np.uint32)))).to_series()

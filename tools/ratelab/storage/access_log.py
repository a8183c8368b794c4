"""Envoy's own record of each request in a lab, joined to the load's records by request id."""

from pathlib import Path

import numpy as np
import polars as pl

from ratelab.outcomes import Reason
from ratelab.storage.arrays import BATCH_SIZE, BoolArray, IntArray

_ENTRY_SCHEMA = {"response_flags": pl.String, "response_code_details": pl.String}
# Only a proxy that runs a user's config logs the last two.
_SCHEMA = {"id": pl.UInt32, **_ENTRY_SCHEMA, "connection": pl.UInt32, "decisions": pl.String}
_REASON_BY_DETAILS = {
    "local_rate_limited": Reason.LOCAL,
    "request_rate_limited": Reason.GLOBAL,
    "rate_limiter_error": Reason.NO_DECISION,
}
# Only the router sets these, so the request had passed all rate limit filters.
_ROUTER_DETAILS = (
    *("via_upstream", "upstream_", "no_healthy_upstream", "response_timeout", "route_not_found", "direct_response"),
)


class AccessLog:
    """Stores one code for each request. Code 0 is a request without a line: a killed Envoy loses its buffer."""

    def __init__(self, paths: list[Path], request_count: int, has_filter_columns: bool = False) -> None:
        self.codes = np.zeros(request_count, np.uint16)
        self.connections = np.zeros(request_count, np.uint32)
        """0 unless a bucket belongs to a connection."""
        schema = dict(list(_SCHEMA.items())[: None if has_filter_columns else 3])
        entries: dict[tuple[str | None, str | None, str], int] = {(None, None, ""): 0}
        for path in paths:
            lines = pl.scan_csv(
                path,
                has_header=False,
                separator=" ",
                quote_char=None,
                schema=schema,
                ignore_errors=True,
                truncate_ragged_lines=True,
            )
            lines = lines if has_filter_columns else lines.with_columns(decisions=pl.lit(""))
            for batch in lines.drop_nulls().filter(pl.col("id") < request_count).collect_batches(chunk_size=BATCH_SIZE):
                for (flags, details, decisions), group in batch.group_by(*_ENTRY_SCHEMA, "decisions"):
                    self.codes[group["id"].to_numpy()] = entries.setdefault((flags, details, decisions), len(entries))
                if has_filter_columns:
                    self.connections[batch["id"].to_numpy()] = batch["connection"].to_numpy()
        self.entries = pl.DataFrame([entry[:2] for entry in entries], _ENTRY_SCHEMA, orient="row")
        self.undecided_filters = np.array([_parse_decisions(*entry[1:]) for entry in entries], np.uint16)
        """By code, a bit for each rate limit filter that made no decision."""
        self._details = [details for _, details, _ in entries]

    def override_reasons(
        self, codes: IntArray, inferred: IntArray, if_admitted: IntArray, is_rejected_later: BoolArray
    ) -> IntArray:
        """Replace the reasons that were inferred from responses, wherever Envoy logged what it did.

        `is_rejected_later` selects the requests that another filter rejects once the limits have admitted them.
        """
        admitted = np.array([bool(details and details.startswith(_ROUTER_DETAILS)) for details in self._details])
        reasons = np.array([_REASON_BY_DETAILS.get(details or "", Reason.TURNED_AWAY) for details in self._details])[
            codes
        ]
        is_admitted = admitted[codes] | (is_rejected_later & (reasons == Reason.TURNED_AWAY))
        return np.select([codes == 0, is_admitted], [inferred, if_admitted], reasons)


def _parse_decisions(details: str | None, decisions: str) -> int:
    """In `5--@1`, the first of three filters added limit headers, and the request got as far as the second."""
    marks, _, last_reached = decisions.partition("@")
    if details in ("local_rate_limited", "request_rate_limited") and last_reached.isdecimal():
        # A rejection has its headers from the start, so a later filter's marker takes them.
        marks = f"{marks[: int(last_reached)]}1".ljust(len(marks), "-")
    return sum(1 << position for position, mark in enumerate(marks) if mark == "-")

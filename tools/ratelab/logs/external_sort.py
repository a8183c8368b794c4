"""Sorts more rows than fit in memory."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

CHUNK_SIZE = 250_000
_SAMPLE_INTERVAL = 250
_ROW_GROUP_SIZE = 16_384


class ExternalSort:
    """Iteration yields sorted chunks, and can be repeated. Rows with equal keys are in one chunk, in input order."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._pending: list[pl.DataFrame] = []
        self._directory = TemporaryDirectory(prefix="ratelab-")  # Private, and removed with this object.
        self._samples: dict[Path, pl.Series] = {}
        """Evenly spaced keys of each sorted file, with its first and its last."""

    def add_rows(self, rows: pl.DataFrame) -> None:
        if not rows.is_empty():
            self._pending.append(rows)
        if sum(map(len, self._pending)) >= CHUNK_SIZE:
            self._write_pending()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if not self._samples:
            yield from [self._sort_pending()] if self._pending else []
            return
        if self._pending:
            self._write_pending()
        keys = pl.concat(self._samples.values()).sort()
        starts = keys.gather_every(max(CHUNK_SIZE // _SAMPLE_INTERVAL, 1)).unique(maintain_order=True)
        for start, end in pairwise([*starts, keys[-1] + 1]):
            paths = [path for path, sample in self._samples.items() if sample[0] < end and sample[-1] >= start]
            rows = pl.scan_parquet(paths, glob=False).filter(pl.col(self._key).is_between(start, end - 1)).collect()
            yield rows.sort(self._key, maintain_order=True)

    def _sort_pending(self) -> pl.DataFrame:
        return pl.concat(self._pending).sort(self._key, maintain_order=True)

    def _write_pending(self) -> None:
        rows, path = self._sort_pending(), Path(self._directory.name, f"{len(self._samples)}.parquet")
        rows.write_parquet(path, compression="lz4", row_group_size=_ROW_GROUP_SIZE)
        keys = rows[self._key]
        self._samples[path] = pl.concat([keys.gather_every(_SAMPLE_INTERVAL), keys.tail(1)])
        self._pending = []

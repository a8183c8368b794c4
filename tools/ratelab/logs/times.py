"""Parses the timestamps of a log into Unix microseconds. A time without a zone is UTC."""

import re

import polars as pl

_EPOCH = "%s"
_ENVOY_DEFAULT, _SECONDS_LENGTH = "%Y-%m-%dT%H:%M:%S%.fZ", len("2026-01-01T00:00:00")
_FORMATS = (
    _ENVOY_DEFAULT,
    "%d/%b/%Y:%H:%M:%S %z",
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%dT%H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f UTC",
    _EPOCH,
)
_EPOCH_SECONDS = (1e8, 1e10)
"""1973 to 2286. The ranges of the four units do not overlap, so a number's size gives its unit."""


def convert_time_format(envoy_format: str) -> str:
    """From the specifiers of Envoy's START_TIME to those of Polars."""
    converted = re.sub(r"%E[\d*]S", "%S%.f", re.sub(r"\.%\d?f", "%.f", envoy_format))
    return _EPOCH if _EPOCH in converted else converted.replace("%Ez", "%z")


def parse_times(texts: pl.Series, preferred_format: str | None = None) -> pl.Series:
    """The result is null where no format applies."""
    formats = [*filter(None, [preferred_format]), *_FORMATS]
    sample = texts.drop_nulls().head(1)
    likely_format = next((name for name in formats if not _parse_format(sample, name).has_nulls()), formats[0])
    times = _parse_format(texts, likely_format)
    for time_format in formats:
        if times.null_count() > texts.null_count():
            times = times.fill_null(_parse_format(texts.set(times.is_not_null(), None), time_format))
    return times


def _parse_format(texts: pl.Series, time_format: str) -> pl.Series:
    if time_format == _ENVOY_DEFAULT:  # Whole seconds repeat, so Polars parses each once.
        fractions = texts.str.slice(_SECONDS_LENGTH).str.extract(r"^(?:\.[0-9]+)?Z$", 0).str.strip_suffix("Z")
        seconds = _parse_format(texts.str.slice(0, _SECONDS_LENGTH), "%Y-%m-%dT%H:%M:%S")
        return seconds + (("0" + fractions).cast(pl.Float64) * 1e6).round().cast(pl.Int64)
    if time_format != _EPOCH:
        has_repeats = "%.f" not in time_format
        return texts.str.to_datetime(time_format, time_unit="us", strict=False, cache=has_repeats).dt.epoch("us")
    number, (earliest, latest) = pl.lit(texts).cast(pl.Float64, strict=False), _EPOCH_SECONDS
    by_unit = (
        pl.when(number.is_between(earliest * scale, latest * scale)).then(number * (1e6 / scale))
        for scale in (1, 1e3, 1e6, 1e9)
    )
    return pl.select(pl.coalesce(by_unit).round().cast(pl.Int64)).to_series()

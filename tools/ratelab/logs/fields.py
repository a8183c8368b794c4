"""The names of a request's fields, and the log columns that provide them. Any other field is a header."""

from collections.abc import Iterable, Mapping

import polars as pl

TIME, ADDRESS, METHOD, PATH, AUTHORITY = "time", "remote-address", ":method", ":path", ":authority"
FORWARDED_FOR = "x-forwarded-for"

# As Envoy Gateway, Contour, Istio and nginx name them. An earlier name takes precedence.
_SYNONYMS = {
    TIME: ("start-time", "@timestamp", "timestamp", "time", "ts", "time-iso8601", "time-local", "datetime", "date"),
    METHOD: ("method", "request-method", "http-method"),
    PATH: ("x-envoy-origin-path", "x-envoy-original-path", "request-uri", "path", "uri"),
    AUTHORITY: ("authority", "http-host", "host"),
    ADDRESS: (
        "downstream-remote-address-without-port",
        "downstream-remote-address",
        "remote-addr",
        "client-address",
        "client-ip",
        "ip",
    ),
}
_FIELD_BY_SYNONYM = {synonym: field for field, synonyms in _SYNONYMS.items() for synonym in synonyms}


def normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def resolve_field(name: str) -> str:
    """The field that a header or a column names: `:path` for `path`, and `x-user` for `X_User`."""
    normalized = normalize_name(name)
    return _FIELD_BY_SYNONYM.get(normalized, normalized)


def map_fields(columns: Iterable[str], renames: Mapping[str, str]) -> dict[str, str]:
    """The column of each field. `renames` maps a column to a header, and takes precedence."""
    by_name = {normalize_name(column): column for column in columns}
    fields = {name.removeprefix("http-"): column for name, column in by_name.items()}  # nginx's $http_x_user
    fields |= {field: by_name[name] for name, field in reversed(_FIELD_BY_SYNONYM.items()) if name in by_name}
    for column, header in renames.items():
        if normalize_name(column) in by_name:
            fields[resolve_field(header)] = by_name[normalize_name(column)]
    return fields


def extract_address(values: pl.Series, trusted_hop_count: int = 0) -> pl.Series:
    """The entry of each x-forwarded-for list that Envoy trusts, without its port. A shorter list gives its first."""
    if not values.str.contains("[,:]").any():
        return values
    if values.str.contains(r"^[0-9.]+:[0-9]+$").all():  # The common case needs no capture group, which is slow.
        return values.str.strip_chars_end("0123456789").str.strip_suffix(":")
    last = values.str.extract(rf"([^, ]+)(?:, *[^, ]+){{0,{trusted_hop_count}}}$")
    return last.str.extract(r"^\[?([0-9.]+|[0-9a-fA-F:.]+)(?:\]:\d+|:\d+|\])?$").fill_null(last)

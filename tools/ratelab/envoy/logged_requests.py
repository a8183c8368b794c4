"""Rebuilds the requests of an access log, with the fields that a config may read."""

import re
from collections.abc import Collection, Iterator, Mapping

import polars as pl

from ratelab.envoy.request_inputs import get_trusted_hops, list_mentioned_names
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.formatting import format_list
from ratelab.load.request import LiteralRequest
from ratelab.logs.fields import ADDRESS, AUTHORITY, FORWARDED_FOR, METHOD, PATH, normalize_name, resolve_field
from ratelab.scenario.traffic import ADDRESS_HEADER

_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection", "upgrade", "expect", "te"}
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IP_ADDRESS = rf"^(?:(?:{_OCTET}\.){{3}}{_OCTET}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$"


class RequestBuilder:
    def __init__(self, config: EnvoyConfig, available_fields: Collection[str], sets_source: bool = True) -> None:
        """`sets_source` lets a request choose its connection's source address, which only a lab can do."""
        names = sorted(name for name in list_mentioned_names(config) - _FRAMING_HEADERS if not name.startswith(":"))
        self.headers = {
            field: name
            for name in names
            if (field := normalize_name(name)) in available_fields and resolve_field(field) == field != ADDRESS
        }
        """The header that each other field becomes."""
        self.fields = [
            field for field in (METHOD, PATH, AUTHORITY, ADDRESS, *self.headers) if field in available_fields
        ]
        hosts = [route.hosts for route in config.entry_points[0].routes]
        self.default_host = hosts[0][0].replace("*", "any") if hosts and all(hosts) else None
        """For a request without a host, if every route needs one."""
        self._hop_count = get_trusted_hops(config)
        self._sets_source = sets_source and any(
            entry.manager.get_bool("use_remote_address") for entry in config.entry_points
        )

    def clean_fields(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Remove what HTTP/1.1 cannot carry, so that no line of a log can add a header or a request."""
        columns = {
            field: pl.col(field).str.replace_all(r"[\x00-\x1f\x7f]", " ").str.strip_chars(" ") for field in self.fields
        }
        if PATH in columns:
            path = columns[PATH].str.replace_all(" ", "%20", literal=True).str.replace(r"^https?://[^/]*", "")
            columns[PATH] = pl.when(path.str.starts_with("/")).then(path).otherwise(pl.lit("/"))
        if ADDRESS in columns:
            columns[ADDRESS] = pl.when(pl.col(ADDRESS).str.contains(_IP_ADDRESS)).then(ADDRESS)
        if METHOD in columns:
            columns[METHOD] = pl.col(METHOD).str.replace_all(r"[^A-Za-z-]", "X").str.to_uppercase()
        return requests.with_columns(**columns)

    def build_request(self, values: Mapping[str, str | None]) -> LiteralRequest:
        """`values` is a row of `clean_fields`."""
        headers = {"host": values.get(AUTHORITY) or self.default_host}
        if address := values.get(ADDRESS):
            # Whichever entry the config trusts, it is the client's.
            headers[FORWARDED_FOR] = ", ".join([address] * (self._hop_count + 1))
            if self._sets_source:
                headers[ADDRESS_HEADER] = f"[{address}]:1" if ":" in address else f"{address}:1"
        headers |= {name: values[field] for field, name in self.headers.items() if values[field]}
        present = {name: value for name, value in headers.items() if value}
        return LiteralRequest(values.get(METHOD) or "GET", values.get(PATH) or "/", present)

    def list_notes(self, missing_headers: list[str]) -> Iterator[str]:
        if AUTHORITY not in self.fields and self.default_host:
            yield f"The log has no host, so every request is sent to {self.default_host}."
        if missing_headers:
            yield f"The log lacks {format_list(missing_headers)}, which routes or limits read. No request has it."


def list_missing_headers(config: EnvoyConfig, available_fields: Collection[str]) -> list[str]:
    """The headers that a route or a global limit reads, and the log lacks."""
    limits = (limit.message for route in config.routes for limit in route.global_limits)
    messages = [route.match for route in config.routes] + [
        message for limit in limits for message in limit.iterate_messages()
    ]
    names = {PATH, *(str(item.get("name")) for message in messages for item in message.get_messages("headers"))}
    for message in messages:
        names.update(re.findall(r"%REQ\(([^)?]+)", str(message.get("format"))))
        names.update([str(message["header_name"])] if "header_name" in message else [])
        names.update(["remote_address"] if message.keys() & {"remote_address", "masked_remote_address"} else [])
    return sorted({name.lower() for name in names if resolve_field(name) not in available_fields})

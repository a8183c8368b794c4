"""Access logs in each supported format, written from a table of requests."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

START = 1_767_225_600  # midnight, a boundary of every window up to a day
_REQUEST = '"{method} {path} HTTP/1.1" 200'
_ENVOY_TAIL = '0 1234 12 11 "{address}" "{agent}" "cc21d9b0-cf5c-432b-8c7e-98aeb7988cd2" "{host}" "10.0.2.1:80"'
_JSON_TAIL = '"method":"{method}","protocol":"HTTP/1.1","response_code":200,"upstream_host":null,"user":"{user}"'
LINE_FORMATS = {
    "envoy": f"[{{iso}}] {_REQUEST} - {_ENVOY_TAIL}",
    "istio": f'[{{iso}}] {_REQUEST} - via_upstream - "-" {_ENVOY_TAIL} outbound|80||api 10.0.2.9:41 10.0.2.9:8080 '
    "{address}:5123 - default",
    "combined": f'{{address}} - - [{{clf}}] {_REQUEST} 1234 "-" "{{agent}}"',
    "gateway": '{{":authority":"{host}","downstream_remote_address":"{address}:5123","start_time":"{iso}",'
    f'"user-agent":"{{agent}}","x-envoy-origin-path":"{{path}}",{_JSON_TAIL}}}}}',
    "contour": '{{"@timestamp":"{iso}","authority":"{host}","downstream_remote_address":"{address}:5123",'
    f'"path":"{{path}}","user_agent":"{{agent}}",{_JSON_TAIL}}}}}',
}
_DEFAULTS = {
    "method": "GET",
    "path": "/items",
    "address": "203.0.113.7",
    "agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/120.0",
    "host": "api.test",
    "user": "alice",
}


def format_lines(line_format: str, seconds: ArrayLike, **columns: object) -> pl.DataFrame:
    """One line for each of `seconds` after START. A column is one string, or a value for each line."""
    times = pl.Series(np.round((START + np.asarray(seconds)) * 1e6).astype(np.int64)).cast(pl.Datetime("us"))
    stamps = {"iso": "%Y-%m-%dT%H:%M:%S%.3fZ", "clf": "%d/%b/%Y:%H:%M:%S +0000"}
    template = LINE_FORMATS.get(line_format, line_format)
    texts = {name: times.dt.strftime(stamp) for name, stamp in stamps.items() if f"{{{name}}}" in template}
    return pl.DataFrame(texts | _DEFAULTS | columns).select(line=pl.format(template))


def write_log(output_path: Path, line_format: str, seconds: ArrayLike, **columns: object) -> Path:
    with output_path.open("ab") as file:
        format_lines(line_format, seconds, **columns).write_csv(file, include_header=False, quote_style="never")
    return output_path

"""Which parts of a request a config may read, and in which formats it logs them."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message

_OUTPUT_FIELDS = ("access_log", "tracing", "@type")
_CODE_FIELDS = ("inline_code", "inline_string", "inline_bytes", "text", "cel_expr_string")


def list_mentioned_names(config: EnvoyConfig) -> set[str]:
    """Every word of the config that could be the name of a header, in lower case."""
    return _find_words(text for _, text in _iterate_strings(config.bootstrap))


def list_names_in_code(config: EnvoyConfig) -> set[str]:
    """The same for Lua and CEL, which may treat any value of a header differently."""
    return _find_words(text for field, text in _iterate_strings(config.bootstrap) if field in _CODE_FIELDS)


def list_log_formats(config: EnvoyConfig) -> list[str]:
    """Each is a format string, or a `json_format` as JSON."""
    formats = []
    for message in config.bootstrap.iterate_messages():
        for logger in message.get_messages("access_log"):
            for settings in logger.iterate_messages():
                texts = (settings.get(field) for field in ("text_format", "inline_string", "format"))
                formats += [text for text in texts if isinstance(text, str)]
                formats += [
                    json.dumps(settings[field]) for field in settings.keys() & {"json_format", "typed_json_format"}
                ]
    return list(dict.fromkeys(formats))


def get_trusted_hops(config: EnvoyConfig) -> int:
    """The entries at the end of a logged x-forwarded-for that come after the client's."""
    messages = config.entry_points[0].manager.iterate_messages()
    return max(message.get_int("xff_num_trusted_hops") for message in messages)


def _find_words(texts: Iterator[str]) -> set[str]:
    return set(re.findall(r":?[a-z0-9][\w.-]*", " ".join(set(texts)).lower()))


def _iterate_strings(value: object, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Message):
        for name in value.keys() - _OUTPUT_FIELDS:
            yield from _iterate_strings(value[name], name)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_strings(item, field)
    elif isinstance(value, str) and field == "inline_bytes":
        with suppress(ValueError):
            yield field, base64.b64decode(value).decode(errors="replace")
    elif isinstance(value, str):
        yield field, value

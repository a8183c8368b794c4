"""Makes a config safe to store and to send to lab hosts: no inline secrets, and no paths of this machine."""

import base64
import re
from pathlib import Path

from ratelab.envoy_config.message import MAP_FIELDS, Message

MASK = "redacted"
MAX_SOURCE_FILE_BYTES = 32 * 2**20
_CREDENTIAL_NAME = re.compile(
    r"(authorization|cookie|(api|access|private|secret|subscription)[-_]?key|token|secret|passw(or)?d|credentials?"
    r"|signature|session([-_]?id)?|jwt|auth)$",
    re.IGNORECASE,
)
_SECRET_FIELDS = {
    "secrets",
    "local_jwks",
    "users",
    "pkcs12",
    "session_ticket_keys",
    "google_grpc",
    "environment_variables",
}
_HEADER_FORMATTER = re.compile(r"%[A-Z_]+[(%]")
_SOURCE_FIELDS = ("default_source_code", "source_code", "local", "body", "text_format_source")


def is_credential_name(name: str, is_query: bool = False) -> bool:
    """`key` and `sig` are credentials only in a query."""
    return bool(_CREDENTIAL_NAME.search(name)) or (is_query and name.lower() in ("key", "sig"))


def mask_secrets(root: Message) -> None:
    """Overwrite keys, passwords and credential headers. No limit depends on them."""
    named_items = {id(message[field]) for message in root.iterate_messages() for field in message.keys() & MAP_FIELDS}
    for message in (message for message in root.iterate_messages() if id(message) not in named_items):
        for field, value in message.items():
            if not (field in _SECRET_FIELDS or is_credential_name(field)):
                continue
            if isinstance(value, str):
                message[field] = MASK
            for inner in Message({field: value}).iterate_messages():
                inner.update((key, MASK) for key in inner.keys() & {"inline_string", "inline_bytes", "json_key"})
        for field in (field for field in message if field.endswith(("headers_to_add", "initial_metadata"))):
            for item in message.get_messages(field):
                header = item.get_message("header") or item
                if is_credential_name(str(header.get("key"))) and not _HEADER_FORMATTER.search(
                    str(header.get("value"))
                ):
                    header.pop("raw_value", None)
                    header["value"] = MASK


def inline_source_files(root: Message, directory: Path) -> None:
    """Embed Lua, Wasm and response bodies. A file is sought at its path, and then beside the config."""
    for message in root.iterate_messages():
        sources = [message[field] for field in _SOURCE_FIELDS if isinstance(message.get(field), Message)]
        for source in (*sources, *message.get_message("source_codes").values()):
            if isinstance(source, Message) and "filename" in source:
                paths = directory / str(source["filename"]), directory / Path(str(source["filename"])).name
                if path := next((path for path in paths if _is_source_file(path)), None):
                    source.clear()
                    source["inline_bytes"] = base64.b64encode(path.read_bytes()).decode()


def _is_source_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= MAX_SOURCE_FILE_BYTES

"""Rejects valid YAML from which envoyproxy/ratelimit's parser loads no rules."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import yaml

from ratelab.errors import InputError

_ESCAPED_SLASH = re.compile(r"(?<!\\)(?:\\\\)*\\/")


def check_portable_yaml(content: str | bytes, source: str, first_line: int = 1) -> None:
    """`content` has been parsed without error, and holds a rule document."""

    def create_error(mark: Any, cause: str, fix: str) -> InputError:
        return InputError(f"{source}:{first_line + mark.line}", f"{cause}, so envoyproxy/ratelimit loads no rules", fix)

    if isinstance(content, bytes):
        content = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8")
    text = content.removeprefix("\ufeff")
    _, document, root = islice(yaml.parse(text, yaml.CSafeLoader), 3)
    if getattr(document, "version", None) not in (None, (1, 1)):
        raise create_error(document.start_mark, "the directive is %YAML 1.2", "Remove that line.")
    if isinstance(root, yaml.ScalarEvent):
        raise create_error(document.start_mark, "the first document is empty", "Remove the extra ---.")
    tokens: Iterable[Any] = yaml.scan(text, yaml.CSafeLoader) if "\\/" in text else ()
    for token in tokens:
        is_double_quoted = getattr(token, "style", None) == '"'
        if is_double_quoted and _ESCAPED_SLASH.search(text[token.start_mark.index : token.end_mark.index]):
            raise create_error(token.start_mark, "a string has the escape \\/", "Write / without the backslash.")

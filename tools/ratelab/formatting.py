"""Formats numbers, durations and lists for messages and reports."""

import re
from collections.abc import Iterable

OUTCOME_LABELS = {
    "allowed": "allowed",
    "failed_open": "failed open",
    "limited": "rate limited",
    "failed_closed": "failed closed",
    "error": "error",
    "dropped": "not sent",
}
"""The admitted outcomes come first."""


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def conjugate_be(count: int) -> str:
    return "was" if count == 1 else "were"


def format_duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.{1 if 0 < seconds < 0.00995 else 0}f} ms"


def format_list(items: Iterable[str], max_items: int = 6) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    items = list(items)
    if len(items) > max_items:
        items = [*items[: max_items - 1], f"{len(items) - max_items + 1:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else items[0]


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def sanitize_text(text: str) -> str:
    """One line, without the characters that a terminal interprets or that XML forbids."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]", "?", " ".join(text.split()))

"""Callbacks through which long operations report their progress."""

from collections.abc import Callable

HostProgressCallback = Callable[[str, str], None]
"""Receives a host name and its current activity."""
ProgressCallback = Callable[[str], None]
"""Receives the current activity of one lab, up to several times a second. It may raise to cancel the operation."""


def ignore_progress(*_: object) -> None:
    pass

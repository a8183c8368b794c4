"""The consoles that commands write to. They never interpret a user's text as markup."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_STYLES = {"error": "bold red", "warning": "bold yellow", "ok": "bold green"}


def print_messages(console: Console, label: str, messages: Iterable[object]) -> None:
    """Print each message on its own line, after `label`."""
    for message in messages:
        console.print(Text.assemble((f"{label}: ", _STYLES.get(label, "bold")), str(message)))

"""The service's own log on stderr, and the decision log on stdout."""

import asyncio
import json
import logging
import re
import sys
import zlib
from collections.abc import Sequence
from functools import lru_cache

from ratelab.algorithms.decision import CounterState, LimitRequest

_FLUSH_INTERVAL = 0.05
_quote_label = lru_cache(maxsize=1024)(json.dumps)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z")
        return json.dumps({"@timestamp": time, "level": record.levelname.lower(), "@message": super().format(record)})


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        """Escape control characters, so that text from a rule file cannot start a new log line."""
        return re.sub(r"[\0-\x1f\x7f]", lambda match: repr(match[0])[1:-1], super().formatMessage(record))


def configure_logging(level: int, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=level, handlers=[handler])


class DecisionLog:
    """Identifies counters by a hash, because descriptor values may be credentials."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def write_decision(
        self, request: LimitRequest, states: Sequence[CounterState], is_rejected: bool, store: str, time: float
    ) -> None:
        line = f"{'DENY' if is_rejected else 'ALLOW'} time={time:.3f}"
        if states:
            index = _find_deciding_index(request, states, is_rejected) if len(states) > 1 else 0
            (rule, stem, _), (remaining, reset, _, window_index) = request.increments[index], states[index]
            line += f" rule={_quote_label(rule.label)} counter={zlib.crc32(stem.encode()) & 0xFFFFFF:06x}"
            line += f" remaining={max(remaining, 0)} reset={reset / 1e6:.1f}s store={store}"
            line += f" window={name}" if (name := rule.windows[window_index].name) else ""
            line += " would_deny=true" if remaining < 0 and not is_rejected else ""
        if not self._lines:
            asyncio.get_running_loop().call_later(_FLUSH_INTERVAL, self.flush)
        self._lines.append(f"{line}\n")

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        sys.stdout.write("".join(lines))
        sys.stdout.flush()


def _find_deciding_index(request: LimitRequest, states: Sequence[CounterState], is_rejected: bool) -> int:
    """Find the increment with the least remaining quota. A limit in shadow mode never causes a rejection."""
    increments = request.increments
    return min(range(len(states)), key=lambda index: (is_rejected and increments[index][0].shadow, states[index][0]))

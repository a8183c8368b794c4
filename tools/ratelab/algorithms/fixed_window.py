"""Counts the cost in windows that are aligned to the epoch."""

from ratelab.algorithms.base import AlgorithmCounter
from ratelab.rules import Window


class FixedWindow(AlgorithmCounter):
    __slots__ = ("end", "used")

    def __init__(self) -> None:
        self.used = self.end = 0

    def evaluate(self, window: Window, cost: int, now: int) -> tuple[int, int, int]:
        used = self.used if now < self.end else 0
        return window.limit - used - cost, window.get_bounds(now)[1] - now, 0

    def consume(self, window: Window, cost: int, now: int) -> None:
        if now >= self.end:
            self.used = 0
            self.expires_at = self.end = window.get_bounds(now)[1]
        self.used = used if (used := self.used + cost) > 0 else 0

    LUA = """
    function algorithms.fixed_window(key, window, cost)
      local used = tonumber(call('GET', key) or 0)
      return window.limit - used - cost, window.until_end, 0, function(amount)
        if amount > 0 or used > 0 then call('INCRBY', key, format('%d', max(amount, -used))) end
        if amount > 0 then call('PEXPIRE', key, format_ttl(window.until_end)) end
      end
    end
    """


COUNTER = FixedWindow

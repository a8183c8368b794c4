"""Adds the current window's count to the previous window's, weighted by its overlap with the sliding window."""

from ratelab.algorithms.base import AlgorithmCounter, divide_ceil
from ratelab.rules import Window


class SlidingWindow(AlgorithmCounter):
    __slots__ = ("current", "previous", "start")

    def __init__(self) -> None:
        self.start = self.previous = self.current = 0

    def _get_state(self, length: int, now: int) -> tuple[int, int, int]:
        start = now - now % length
        if start <= self.start:
            return self.start, self.previous, self.current
        return start, self.current if start == self.start + length else 0, 0

    def evaluate(self, window: Window, cost: int, now: int) -> tuple[int, int, int]:
        length = window.micros
        start, previous, current = self._get_state(length, now)
        until_end, headroom = start + length - now, window.limit - current - cost
        remaining = headroom - divide_ceil(previous * min(until_end, length), length)
        if remaining >= 0 or cost > window.limit:
            return remaining, until_end, 0
        if headroom >= 0:
            return remaining, until_end - headroom * length // previous, 0
        return remaining, until_end + length - (window.limit - cost) * length // current, 0

    def consume(self, window: Window, cost: int, now: int) -> None:
        self.start, self.previous, self.current = self._get_state(window.micros, now)
        self.current = max(0, self.current + cost)
        self.expires_at = self.start + 2 * window.micros

    LUA = """
    function algorithms.sliding_window(key, window, cost)
      local length, limit = window.length, window.limit
      local start, previous, current = (call('GET', key) or '0 0 0'):match('(%d+) (%d+) (%d+)')
      start, previous, current = tonumber(start), tonumber(previous), tonumber(current)
      local window_start = now + window.until_end - length
      if window_start > start then
        start, previous, current = window_start, window_start == start + length and current or 0, 0
      end
      local until_end, headroom = start + length - now, limit - current - cost
      local remaining, reset = headroom - ceil(previous * min(until_end, length) / length), until_end
      if remaining < 0 and headroom >= 0 then
        reset = until_end - floor(headroom * length / previous)
      elseif remaining < 0 and cost <= limit then
        reset = until_end + length - floor((limit - cost) * length / current)
      end
      return remaining, reset, 0, function(amount)
        local state = format('%d %d %d', start, previous, max(0, current + amount))
        call('SET', key, state, 'PX', format_ttl(until_end + length))
      end
    end
    """


COUNTER = SlidingWindow

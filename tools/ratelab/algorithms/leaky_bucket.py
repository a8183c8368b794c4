"""Delays requests to an even rate, and rejects those whose delay would exceed `max_delay`. The level is the queue."""

from ratelab.algorithms.base import divide_ceil
from ratelab.algorithms.bucket import BucketCounter
from ratelab.rules import Window


class LeakyBucketCounter(BucketCounter):
    __slots__ = ()

    def evaluate(self, window: Window, cost: int, now: int) -> tuple[int, int, int]:
        level = self.get_level(window, now)
        headroom = window.max_delay_micros * window.limit - level
        if headroom < 0:
            return -max(cost, 1), divide_ceil(-headroom, window.limit), 0
        remaining = max(0, headroom // window.micros + 1 - cost)
        delay = divide_ceil(level, window.limit) if cost else 0
        return remaining, divide_ceil(level + cost * window.micros, window.limit), delay

    LUA = f"""{BucketCounter.LUA}
    function algorithms.leaky_bucket(key, window, cost)
      local level, new_level, consume = read_bucket(key, window, cost)
      local headroom = window.max_delay * window.limit - level
      if headroom < 0 then return -max(cost, 1), ceil(-headroom / window.limit), 0, consume end
      local remaining = max(0, floor(headroom / window.length) + 1 - cost)
      return remaining, ceil(new_level / window.limit), cost > 0 and ceil(level / window.limit) or 0, consume
    end
    """


COUNTER = LeakyBucketCounter

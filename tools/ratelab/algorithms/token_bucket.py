"""Admits a burst, then a steady rate. The level is the number of tokens that are missing."""

from ratelab.algorithms.base import divide_ceil
from ratelab.algorithms.bucket import BucketCounter
from ratelab.rules import Window


class TokenBucketCounter(BucketCounter):
    __slots__ = ()

    def evaluate(self, window: Window, cost: int, now: int) -> tuple[int, int, int]:
        new_level = self.get_level(window, now) + cost * window.micros
        headroom = window.burst * window.micros - new_level
        if cost > window.burst:
            return headroom // window.micros, window.micros, 0
        return headroom // window.micros, divide_ceil(new_level if headroom >= 0 else -headroom, window.limit), 0

    LUA = f"""{BucketCounter.LUA}
    function algorithms.token_bucket(key, window, cost)
      local _, new_level, consume = read_bucket(key, window, cost)
      local headroom = window.burst * window.length - new_level
      local reset = ceil((headroom >= 0 and new_level or -headroom) / window.limit)
      return floor(headroom / window.length), cost > window.burst and window.length or reset, 0, consume
    end
    """


COUNTER = TokenBucketCounter

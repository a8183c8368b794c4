"""The state that the token bucket and the leaky bucket have in common."""

from ratelab.algorithms.base import AlgorithmCounter, divide_ceil
from ratelab.rules import Window


class BucketCounter(AlgorithmCounter):
    """Each unit of cost raises `level` by the window's length, and each microsecond lowers it by the limit."""

    __slots__ = ("level", "updated_at")

    def __init__(self) -> None:
        self.level = self.updated_at = 0

    def get_level(self, window: Window, now: int) -> int:
        drained = (now - self.updated_at) * window.limit if now > self.updated_at else 0
        return self.level - drained if drained < self.level else 0

    def consume(self, window: Window, cost: int, now: int) -> None:
        self.level = max(0, self.get_level(window, now) + cost * window.micros)
        self.updated_at = max(now, self.updated_at)
        self.expires_at = self.updated_at + divide_ceil(self.level, window.limit)

    LUA = """
    local function read_bucket(key, window, cost)
      local stored_level, updated_at = (call('GET', key) or '0 0'):match('(%d+) (%d+)')
      updated_at = tonumber(updated_at)
      local level = max(0, tonumber(stored_level) - max(0, now - updated_at) * window.limit)
      return level, level + cost * window.length, function(amount)
        local new_level = max(0, level + amount * window.length)
        local ttl = format_ttl(max(0, updated_at - now) + new_level / window.limit)
        call('SET', key, format('%.0f %d', new_level, max(now, updated_at)), 'PX', ttl)
      end
    end
    """

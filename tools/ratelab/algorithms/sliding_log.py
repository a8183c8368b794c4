"""Logs each admission with a running total, so the oldest and the newest entry give the cost in the window."""

from bisect import bisect_left
from collections import deque
from operator import itemgetter

from ratelab.algorithms.base import AlgorithmCounter
from ratelab.rules import Window


class SlidingLog(AlgorithmCounter):
    __slots__ = ("expired_total", "log", "total")

    def __init__(self) -> None:
        self.log: deque[tuple[int, int]] = deque()  # (time, running total)
        self.total = self.expired_total = 0

    def evaluate(self, window: Window, cost: int, now: int) -> tuple[int, int, int]:
        log, length = self.log, window.micros
        while log and log[0][0] <= now - length:
            self.expired_total = log.popleft()[1]
        remaining = window.limit - (self.total - self.expired_total) - cost
        if not log or cost > window.limit:
            return remaining, length, 0
        # The entry whose expiry frees enough quota.
        index = bisect_left(log, self.expired_total - remaining, key=itemgetter(1)) if remaining < -1 else 0
        return remaining, log[index][0] + length - now, 0

    def consume(self, window: Window, cost: int, now: int) -> None:
        if cost < 0:
            self._remove_newest(-cost)
            return
        time = max(now, self.log[-1][0]) if self.log else now
        self.total += cost
        self.log.append((time, self.total))
        self.expires_at = time + window.micros

    def _remove_newest(self, amount: int) -> None:
        self.total = max(self.expired_total, self.total - amount)
        while self.log and self.log[-1][1] > self.total:
            time, _ = self.log.pop()
            if (self.log[-1][1] if self.log else self.expired_total) < self.total:
                self.log.append((time, self.total))

    # A sorted set, scored by time. Each member is "total:cost:time".
    LUA = """
    local function read_log_entry(key, index)
      local member = call('ZRANGE', key, index, index)[1]
      if member then
        local total, cost, time = member:match('(%d+):(%d+):(%d+)')
        return tonumber(total), tonumber(cost), tonumber(time)
      end
    end

    local function find_time_of_total(key, total)
      local low, high = 0, call('ZCARD', key) - 1
      while low < high do
        local middle = floor((low + high) / 2)
        if read_log_entry(key, middle) < total then low = middle + 1 else high = middle end
      end
      return select(3, read_log_entry(key, low))
    end

    local function remove_newest(key, amount)
      while amount > 0 do
        local total, cost, time = read_log_entry(key, '-1')
        if not total then return end
        if cost > amount then -- sorts before the entry that it replaces
          call('ZADD', key, format('%d', time), format('%016d:%d:%d', total - amount, cost - amount, time))
        end
        call('ZREMRANGEBYRANK', key, '-1', '-1')
        amount = amount - cost
      end
    end

    function algorithms.sliding_log(key, window, cost)
      local length = window.length
      local first_total, first_cost, first_time = read_log_entry(key, '0')
      if first_time and first_time <= now - length then
        call('ZREMRANGEBYSCORE', key, '-inf', format('%d', now - length))
        first_total, first_cost, first_time = read_log_entry(key, '0')
      end
      local total, expired_total, time, reset = 0, 0, now, length
      if first_time then
        local last_total, _, last_time = read_log_entry(key, '-1')
        total, expired_total, time = last_total, first_total - first_cost, max(now, last_time)
      end
      local remaining = window.limit - (total - expired_total) - cost
      if first_time and cost <= window.limit then
        local entry_time = -remaining > first_cost and find_time_of_total(key, expired_total - remaining) or first_time
        reset = entry_time + length - now
      end
      return remaining, reset, 0, function(amount)
        if amount < 0 then return remove_newest(key, -amount) end
        call('ZADD', key, format('%d', time), format('%016d:%d:%d', total + cost, cost, time))
        call('PEXPIRE', key, format_ttl(time + length - now))
      end
    end
    """


COUNTER = SlidingLog

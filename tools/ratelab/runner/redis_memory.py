"""Measures the memory that a lab's counters take in Redis."""

from typing import NamedTuple

from ratelab.lab.lab import Lab

# One script, so that no client's buffers change in between. The first use of a command allocates its statistics.
_FLUSH_SCRIPT = """
local function read_memory() return tonumber(redis.call('INFO', 'memory'):match('used_memory:(%d+)')) end
read_memory()
local key_count, before = redis.call('DBSIZE'), read_memory()
redis.call('FLUSHALL', 'SYNC')
return {key_count, before - read_memory()}
"""


class RedisMemory(NamedTuple):
    key_count: int = 0
    size: int = 0

    @property
    def bytes_per_key(self) -> float | None:
        return self.size / self.key_count if self.key_count else None


def flush_and_measure(lab: Lab) -> RedisMemory:
    """The memory that a flush frees, which includes the hash tables. The lab must have been flushed before."""
    results = [lab.execute_redis(primary, "EVAL", _FLUSH_SCRIPT, 0) for primary in lab.find_primaries()]
    return RedisMemory(sum(key_count for key_count, _ in results), sum(max(0, size) for _, size in results))

"""LOCAL_CACHE_SIZE_IN_BYTES: caches the fixed windows that are over their limit, and rejects without querying Redis."""

from collections import OrderedDict

from ratelab.algorithms.decision import CounterState, LimitRequest, StoreError
from ratelab.limiter.redis_store import RedisStore, StatesCallback, consume_counters
from ratelab.rules import build_redis_key
from ratelab.rules.model import shorten_key

_BYTES_PER_KEY = 128


class LocalCache:
    def __init__(self, size_bytes: int, redis: RedisStore) -> None:
        self._capacity, self._redis = max(size_bytes // _BYTES_PER_KEY, 1), redis
        self._exceeded_keys: OrderedDict[str, None] = OrderedDict()

    def consume(self, request: LimitRequest, now: int, on_states: StatesCallback) -> None:
        keys = [
            shorten_key(build_redis_key("", stem, rule.windows[0], now / 1e6)) if rule.counts_rejections else ""
            for rule, stem, _ in request.increments
        ]
        for key, (_, _, cost) in zip(keys, request.increments, strict=True):
            if cost < 0:
                self._exceeded_keys.pop(key, None)
        is_cached = [key in self._exceeded_keys for key in keys]
        skip_costs = request.modes.stop_when_over and any(is_cached)
        uncached = [
            (rule, stem, min(cost, 0) if skip_costs else cost)
            for index, (rule, stem, cost) in enumerate(request.increments)
            if not is_cached[index]
        ]

        def merge_states(result: list[CounterState] | StoreError) -> None:
            if isinstance(result, StoreError):
                return on_states(result)
            states, redis_states = [], iter(result)
            for (rule, _, cost), key, is_hit in zip(request.increments, keys, is_cached, strict=True):
                cached_state = -max(cost, 1), rule.windows[0].get_bounds(now)[1] - now, 0, 0
                states.append(cached_state if is_hit else next(redis_states))
                if key and states[-1][0] < 0:
                    self._exceeded_keys[key] = None
            while len(self._exceeded_keys) > self._capacity:
                self._exceeded_keys.popitem(last=False)
            return on_states(states)

        if not uncached:
            merge_states([])
        elif request.modes.stop_when_over:
            self._redis.consume_unless_over(uncached, now, merge_states)
        else:
            consume_counters([self._redis.create_counter(*increment) for increment in uncached], now, merge_states)

"""The capacity and expiry of the memory store."""

import tracemalloc

import pytest

from ratelab.algorithms.decision import LimiterModes, LimitRequest, StoreError
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.rules import Match, Rule, Window

RULE = Rule("edge", (), (Window("", "sliding_log", 10, 2, 2),))


def consume(store, time, *stems):
    """Return the remaining quota of each counter."""
    request = LimitRequest([Match(RULE, stem) for stem in stems], [1] * len(stems), LimiterModes())
    return [state[0] for state in store.consume(request, time)]


def test_a_full_store_fails_new_clients_until_a_counter_expires():
    store = MemoryStore(max_entries=2)
    for client, time in (("a", 0), ("b", 1), ("a", 5)):
        consume(store, time, client)
    with pytest.raises(StoreError, match="all 2 counters"):
        consume(store, 10.5, "c")
    consume(store, 11.5, "c")
    assert len(store) == 2
    assert consume(store, 11.5, "a") == [0]


def test_a_full_store_still_enforces_its_stored_counters():
    store = MemoryStore(max_entries=1)
    for user in ("user-1", "user-2"):
        with pytest.raises(StoreError):
            consume(store, 1, "address", user)
    assert consume(store, 1, "user-3", "address") == [1, -1]


def test_a_request_does_not_evict_its_own_expired_counter():
    store = MemoryStore(max_entries=1)
    consume(store, 0, "a")
    with pytest.raises(StoreError):
        consume(store, 20, "a", "b")
    assert consume(store, 20, "a") == [0]


def test_long_keys_stay_distinct_and_use_bounded_memory():
    store = MemoryStore()
    tracemalloc.start()
    remaining = [consume(store, 1, "x" * 100_000 + str(client % 50)) for client in range(100)]
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert remaining == [[1]] * 50 + [[0]] * 50
    assert retained_bytes < 500_000

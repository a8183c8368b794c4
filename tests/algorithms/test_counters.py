"""Each algorithm matches its definition, and its Lua implementation matches the Python one."""

import asyncio
from fractions import Fraction
from functools import cache
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelab.algorithms.counters import COUNTERS
from ratelab.algorithms.decision import LimiterModes, LimitRequest
from ratelab.algorithms.memory_store import MemoryStore
from ratelab.limiter.redis_settings import RedisEndpoint, RedisSettings
from ratelab.limiter.redis_store import RedisStore, consume_counters
from ratelab.rules import Match, Rule, Window, build_redis_key
from support.redis_server import RedisServer

QUICK = settings(derandomize=True, deadline=None, max_examples=100)
START = 1_767_225_600_000_000  # in microseconds, like every time here
MINUTE = 60_000_000

gaps = st.sampled_from([0, 0, 0, 1, MINUTE // 7, MINUTE // 3, MINUTE - 1, MINUTE]) | st.integers(0, MINUTE // 2)
costs = st.sampled_from([1, 1, 1, 1, 0, 2, 3, 9])
traffic = st.lists(st.tuples(gaps, costs), min_size=15, max_size=40)


@st.composite
def generate_window(draw, algorithm=None, name=""):
    algorithm = algorithm or draw(st.sampled_from(list(COUNTERS)))
    limit = draw(st.integers(1 if algorithm.endswith("bucket") else 0, 7))
    burst = draw(st.integers(1, 9)) if algorithm == "token_bucket" else limit
    seconds, unit = draw(st.sampled_from([(60, "minute"), (60, ""), (90.5, "")]))
    return Window(name, algorithm, seconds, limit, burst, draw(st.sampled_from([0, 20, 60])), unit)


several_windows = st.tuples(generate_window(name="a"), generate_window(name="b"), generate_window(name="c"))


def build_request(*windows, cost=1, stem="s_"):
    return LimitRequest([Match(Rule("edge", (), windows), stem)], [cost], LimiterModes())


def get_queue_end(window, history):
    queue_end = 0
    for time, cost in history:
        queue_end = max(queue_end, time) + Fraction(cost * window.micros, window.limit)
    return queue_end


def is_admissible(window, history, now, cost):
    """The definitions in docs/reference/rules.md, computed from the whole history."""
    length = window.micros
    start = now - now % length
    current = sum(amount for time, amount in history if time >= start)
    match window.algorithm:
        case "fixed_window":
            return current + cost <= window.limit
        case "sliding_log":
            return sum(amount for time, amount in history if time > now - length) + cost <= window.limit
        case "sliding_window":
            previous = sum(amount for time, amount in history if start - length <= time < start)
            return previous * (1 - Fraction(now - start, length)) + current + cost <= window.limit
        case "token_bucket":
            tokens, previous_time = window.burst, 0
            for time, amount in [*history, (now, cost)]:
                tokens, previous_time = (
                    min(window.burst, tokens + Fraction((time - previous_time) * window.limit, length)) - amount,
                    time,
                )
            return tokens >= 0
        case "leaky_bucket":
            return get_queue_end(window, history) - now <= round(window.max_delay * 1e6)


@pytest.mark.parametrize("algorithm", COUNTERS)
@QUICK
@given(data=st.data(), traffic=traffic)
def test_admissions_and_reset_times_match_the_definition(algorithm, data, traffic):
    window, store, history, now = data.draw(generate_window(algorithm)), MemoryStore(), [], START
    for gap, cost in traffic:
        now += gap
        store.remove_expired(now / 1e6)
        ((remaining, reset, delay, _),) = store.consume(build_request(window, cost=cost), now / 1e6)
        assert (remaining >= 0) == is_admissible(window, history, now, cost)
        if algorithm == "leaky_bucket" and remaining >= 0 and cost:
            assert 0 <= delay - max(get_queue_end(window, history) - now, 0) < 1
        if remaining >= 0 or window.counts_rejections:
            history.append((now, cost))
        if remaining >= 0:
            assert is_admissible(window, history, now, 1) == (remaining > 0)
        elif is_admissible(window, [], now, cost):
            assert is_admissible(window, history, now + reset, cost)
            assert not is_admissible(window, history, now + reset - 1, cost)


@QUICK
@given(several_windows, traffic)
def test_several_windows_are_consumed_atomically(windows, traffic):
    store, history, now = MemoryStore(), [], START
    for gap, cost in traffic:
        now += gap
        ((remaining, reset, _, window_index),) = store.consume(build_request(*windows, cost=cost), now / 1e6)
        assert (remaining >= 0) == all(is_admissible(window, history, now, cost) for window in windows)
        if remaining >= 0:
            history.append((now, cost))
            continue
        assert not is_admissible(windows[window_index], history, now, cost)
        if all(is_admissible(window, [], now, cost) for window in windows):
            assert all(is_admissible(window, history, now + reset, cost) for window in windows)


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


async def consume_in_redis(port, timed_requests, stop_when_over):
    endpoints = (RedisEndpoint(("127.0.0.1", port)),)
    store = RedisStore(RedisSettings(endpoints, connect_timeout=30, command_timeout=30), None, jitter=300)
    connecting, results, states = asyncio.create_task(store.maintain_connections()), asyncio.Queue(), []
    get_counter = cache(store.create_counter)  # as the service does
    for now, request in timed_requests:
        if stop_when_over:
            store.consume_unless_over(request.increments, now, results.put_nowait)
        else:
            consume_counters([get_counter(*increment) for increment in request.increments], now, results.put_nowait)
        states.append(await results.get())
    connecting.cancel()
    return states


@settings(QUICK, max_examples=150)
@given(
    st.lists(st.tuples(generate_window()) | several_windows, min_size=1, max_size=3),
    st.lists(st.tuples(gaps, costs | costs | st.sampled_from([-1, -2, -20])), min_size=15, max_size=40),
    st.booleans(),
    st.booleans(),
)
def test_redis_and_memory_return_the_same_states(shared_redis, limits, traffic, stop_when_over, skewed):
    shared_redis.client.flushall()
    matches = [Match(Rule("edge", (), rule_windows), f"é\0{index}_") for index, rule_windows in enumerate(limits)]
    # A clock that is behind reaches an earlier fixed window in Redis, which the memory store does not keep.
    skewed &= all(window.algorithm != "fixed_window" for rule_windows in limits for window in rule_windows)
    timed_requests, now = [], START
    for index, (gap, cost) in enumerate(traffic):
        now += gap
        request = LimitRequest(matches, [cost] * len(matches), LimiterModes(stop_when_over=stop_when_over))
        timed_requests.append((now - skewed * (index % 2) * 300_000, request))

    memory = MemoryStore()
    expected = [memory.consume(request, time / 1e6) for time, request in timed_requests]
    assert asyncio.run(consume_in_redis(shared_redis.port, timed_requests, stop_when_over)) == expected

    times = [time / 1e6 for time, _ in timed_requests]
    expected_keys = {
        build_redis_key("", stem, window, time) for rule, stem in matches for window in rule.windows for time in times
    }
    assert set(shared_redis.client.keys("*")) <= expected_keys
    keyspace = shared_redis.client.info("keyspace").get("db0", {})
    assert keyspace.get("expires") == keyspace.get("keys")


@pytest.mark.parametrize(
    ("window", "expected_ttl"),
    [
        (Window("a", "fixed_window", 60, 2, 2), 41),
        (Window("", "sliding_log", 60, 2, 2), 61),
        (Window("", "sliding_window", 60, 2, 2), 101),
        (Window("", "token_bucket", 60, 2, 2), 31),
        (Window("", "fixed_window", 60, 2, 2, unit="minute"), 120 + 150),
    ],
)
def test_a_key_expires_just_after_its_state_becomes_irrelevant(shared_redis, monkeypatch, window, expected_ttl):
    monkeypatch.setattr("random.random", lambda: 0.5)  # half of the default jitter of 300 s
    client = shared_redis.client
    client.flushall()
    with client.monitor() as monitor:
        asyncio.run(consume_in_redis(shared_redis.port, [(START + 20_000_000, build_request(window))], False))
        client.echo("end")
        commands = takewhile("ECHO end".__ne__, (entry["command"] for entry in monitor.listen()))
        scales = {"EXPIRE": 1000, "PEXPIRE": 1, "SET": 1}
        ttls = [int(words[-1]) * scales[words[0]] for words in map(str.split, commands) if words[0] in scales]
    assert ttls == [expected_ttl * 1000]


def test_a_repeated_request_sets_the_ttl_of_the_next_window(shared_redis):
    shared_redis.client.flushall()
    request = build_request(Window("", "fixed_window", 60, 2, 2, unit="minute"))
    asyncio.run(consume_in_redis(shared_redis.port, [(START, request), (START + MINUTE, request)], False))
    assert [shared_redis.client.ttl(key) > 0 for key in shared_redis.client.keys("*")] == [True, True]


@pytest.mark.parametrize("algorithm", COUNTERS)
def test_a_refund_restores_quota_but_never_more_than_the_limit(algorithm):
    window, store = Window("", algorithm, 60, 6, 6, max_delay=50), MemoryStore()
    remaining = [store.consume(build_request(window, cost=cost), 600)[0][0] for cost in (3, 2, -3, 1, -99, 1)]
    assert remaining == [3, 1, 4, 3, 6, 5]


def test_a_clock_that_steps_back_does_not_increase_the_weight_of_the_previous_window():
    store, request = MemoryStore(), build_request(Window("", "sliding_window", 60, 9, 9))
    assert [store.consume(request, time)[0][0] for time in (30, 60, 59)] == [8, 7, 6]

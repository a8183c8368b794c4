"""Redis Cluster, the per-second Redis, a key-routing proxy, Sentinel discovery and calendar months."""

import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis.crc import key_slot

from ratelab.limiter.redis_cluster import compute_slot
from ratelab.rules import Window, build_redis_key
from support.envoy import ANY_PORT, build_cluster, build_typed_config, start_envoy
from support.limiter import Limiter, build_limit_request
from support.redis_cluster import run_cluster_command, start_cluster
from support.redis_server import RedisServer
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import wait_until

WINDOWS = "a: {unit: hour, requests_per_unit: 3}, b: {unit: day, requests_per_unit: 9, algorithm: sliding_log}"
RULES = format_rule_file(f"key: user, {format_hourly_limit(3)}", f"key: team, rate_limit: {{windows: {{{WINDOWS}}}}}")
ENFORCED = [200, 200, 200, 429]


def build_user_key(user):
    return f"edge_user_{user}_{int(time.time()) // 3600 * 3600}"


def find_user(prefix, is_on_first_shard):
    users = (prefix + "x" * length for length in range(100))
    return next(user for user in users if (key_slot(build_user_key(user).encode()) < 8192) == is_on_first_shard)


@given(st.text("{}a_"))
def test_slots_match_redis_and_all_windows_of_a_rule_share_one(stem):
    windows = Window("a", "fixed_window", 1, 1, 1), Window("b", "token_bucket", 60, 1, 1)
    assert compute_slot(stem.encode()) == key_slot(stem.encode())
    assert len({key_slot(build_redis_key("", stem, window, 99).encode()) for window in windows}) == 1


def test_cluster_counts_exactly_through_a_migration_a_failover_and_a_dead_shard(tmp_path):
    with (
        start_cluster(tmp_path, node_count=3, primary_count=2) as (first, second, replica),
        Limiter(tmp_path, RULES, REDIS_TYPE="cluster", REDIS_URL=f"127.0.0.1:{first.port}") as limiter,
    ):
        first_id, second_id = (run_cluster_command(node, "MYID") for node in (first, second))
        wait_until(lambda: first_id in run_cluster_command(replica, "NODES"))
        run_cluster_command(replica, "REPLICATE", first_id)
        limiter.wait_healthy()
        for value in ("a", "b", "{}", "{"):
            assert limiter.send_requests(4, user=value, team=value) == ENFORCED
        assert (first.client.keys("edge_user_*") + second.client.keys("edge_user_*")).count(build_user_key("a")) == 1

        user = find_user("migrating", is_on_first_shard=True)
        slot = key_slot(build_user_key(user).encode())
        run_cluster_command(second, "SETSLOT", slot, "IMPORTING", first_id)
        run_cluster_command(first, "SETSLOT", slot, "MIGRATING", second_id)
        assert limiter.send_requests(2, user=user) == ENFORCED[:2]
        assert first.client.info("errorstats")["errorstat_ASK"]["count"] >= 2
        for key in run_cluster_command(first, "GETKEYSINSLOT", slot, 100):
            first.client.migrate("127.0.0.1", second.port, key, 0, 30_000)
        for node in (second, first):
            run_cluster_command(node, "SETSLOT", slot, "NODE", second_id)
        assert limiter.send_requests(2, user=user) == ENFORCED[2:]
        assert second.client.ttl(build_user_key(user)) > 0

        user = find_user("failover", is_on_first_shard=True)
        assert limiter.send_requests(2, user=user) == ENFORCED[:2]
        wait_until(lambda: build_user_key(user) in replica.client.keys("*"))
        wait_until(lambda: replica.client.info()["master_repl_offset"] == first.client.info()["master_repl_offset"])
        first.kill()
        wait_until(lambda: limiter.get_health() == (200, "DEGRADED: redis: unreachable"))
        assert limiter.send_requests(1, user=user) == [400]
        assert limiter.send_requests(4, user=find_user("healthy", is_on_first_shard=False)) == ENFORCED
        run_cluster_command(replica, "FAILOVER", "TAKEOVER")
        limiter.wait_healthy()
        assert limiter.send_requests(2, user=user) == ENFORCED[2:]


def test_per_second_limits_use_the_second_redis(tmp_path, redis):
    rules = format_rule_file(
        f"key: user, {format_hourly_limit(3)}", "key: ip, rate_limit: {unit: second, requests_per_unit: 9}"
    )
    with RedisServer(tmp_path, "--requirepass", "other", password="other") as second:
        settings = {name.replace("REDIS", "REDIS_PERSECOND"): value for name, value in second.environment.items()}
        settings |= {"REDIS_PERSECOND": True, "REDIS_PERSECOND_AUTH": "other"}
        with Limiter(tmp_path, rules, **redis.environment, **settings) as limiter:
            limiter.wait_healthy()
            assert limiter.send_requests(4, user="a", ip="b") == ENFORCED
        assert redis.client.keys() == [build_user_key("a")]
        assert {key.rpartition("_")[0] for key in second.client.keys("*")} == {"edge_ip_b"}


def test_limits_hold_behind_a_proxy_that_routes_by_key(tmp_path, redis):
    settings = {"op_timeout": "20s", "enable_hashtagging": True}
    config = {"stat_prefix": "redis", "settings": settings, "prefix_routes": {"catch_all_route": {"cluster": "redis"}}}
    proxy_filter = build_typed_config("filters.network.redis_proxy.v3.RedisProxy", **config)
    listener = {"address": ANY_PORT, "filter_chains": [{"filters": [{"name": "redis", "typed_config": proxy_filter}]}]}
    with RedisServer(tmp_path) as other:
        cluster = build_cluster("redis", redis.port, lb_policy="MAGLEV")
        cluster["load_assignment"]["endpoints"] += build_cluster("redis", other.port)["load_assignment"]["endpoints"]
        with (
            start_envoy(listener, clusters=(cluster,)) as proxy,
            Limiter(tmp_path, RULES, REDIS_URL=f"redis://127.0.0.1:{proxy.ports[0]}") as limiter,
        ):
            limiter.wait_healthy()
            for value in "abcdefghijklmnop":
                assert limiter.send_requests(2, user=value, team=value) == ENFORCED[:2]
                assert limiter.send_requests(2, team=value) == ENFORCED[2:]
        assert redis.client.dbsize() > 0 < other.client.dbsize()


def test_further_sentinels_are_discovered(tmp_path, redis):
    def create_sentinel(name, *lines):
        (tmp_path / name).write_text("\n".join(["requirepass watch", f"sentinel monitor main {address} 2", *lines, ""]))
        return RedisServer(tmp_path, tmp_path / name, "--sentinel", password="watch")

    address = f"127.0.0.1 {redis.port}"
    with (
        create_sentinel("unlisted") as unlisted,
        create_sentinel("listed", f"sentinel known-sentinel main 127.0.0.1 {unlisted.port} {'a' * 40}") as listed,
        Limiter(
            tmp_path, RULES, REDIS_TYPE="sentinel", REDIS_URL=f"main,redis://:watch@127.0.0.1:{listed.port}"
        ) as limiter,
    ):
        limiter.wait_healthy()
        listed.kill()
        redis.kill()
        wait_until(lambda: limiter.get_health()[0] == 500)
        redis.start()
        limiter.wait_healthy()
        assert limiter.send_requests(4, user="a") == ENFORCED


@pytest.mark.parametrize("backend", ["redis", "memory"])
def test_a_calendar_month_ends_on_the_first_of_the_next(backend, tmp_path, redis):
    rules = format_rule_file("key: user, rate_limit: {unit: month, requests_per_unit: 1}")
    start, now = (datetime(2096, 2, day, tzinfo=UTC).timestamp() for day in (1, 28))
    settings = {"USE_CALENDAR_MONTH_RATE_LIMIT": True, "CLOCK_OFFSET": f"{now - time.time():.0f}s"}
    with Limiter(tmp_path, rules, BACKEND_TYPE=backend, **settings, **redis.environment) as limiter:
        limiter.wait_healthy()
        (status,) = limiter.post_json(build_limit_request(user="a")).json()["statuses"]
    assert status["currentLimit"]["unit"] == "MONTH"
    assert int(status["durationUntilReset"][:-1]) == pytest.approx(2 * 86400, abs=300)  # a leap year
    assert redis.client.keys() == ([f"edge_user_a_{start:.0f}"] if backend == "redis" else [])

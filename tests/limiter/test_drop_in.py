"""Settings, ACL users and requests that work with envoyproxy/ratelimit."""

import re
import socket
from pathlib import Path

import pytest

from ratelab.errors import InputError
from ratelab.limiter.redis_settings import RedisEndpoint
from ratelab.limiter.settings import Settings
from support.limiter import Limiter, build_limit_request, get_upstream_command
from support.redis_server import RedisServer
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import wait_until

RULES = format_rule_file(f"key: user, {format_hourly_limit(2)}")
ENFORCED = [200, 200, 429]
UPSTREAM_VARIABLES = (Path(__file__).parents[1] / "data" / "upstream-variables.txt").read_text().split()


@pytest.mark.parametrize("name", UPSTREAM_VARIABLES)
def test_each_upstream_variable_takes_effect_or_is_named_at_startup(name, certificate):
    """With every feature on, some value of the variable must change the settings, or be reported by name."""
    cert, key = map(str, certificate)
    flags = "REDIS_TLS REDIS_PERSECOND GRPC_SERVER_USE_TLS CONFIG_GRPC_XDS_SERVER_USE_TLS USE_PROMETHEUS USE_STATSD"
    variables = dict.fromkeys([*flags.split(), "LIMIT_RESPONSE_HEADERS_ENABLED"], "true")
    variables |= {"CONFIG_TYPE": "GRPC_XDS_SOTW", "GRPC_CLIENT_TLS_CACERT": cert}
    for prefix in ("GRPC_SERVER_TLS", "REDIS_TLS_CLIENT", "CONFIG_GRPC_XDS_CLIENT_TLS"):
        variables |= {f"{prefix}_CERT": cert, f"{prefix}_KEY": key}
    for prefix in ("REDIS", "REDIS_PERSECOND"):
        variables |= {f"{prefix}_TYPE": "sentinel", f"{prefix}_URL": "main,127.0.0.1:1"}
    try:
        settings = Settings(variables | {name: "unusual"})
    except InputError as error:
        assert error.location == name  # noqa: PT017
    else:
        assert name in settings.ignored or "unusual" in describe_object(settings).lower()


def describe_object(value):
    if isinstance(value, tuple):
        return " ".join(map(describe_object, value))
    is_settings = type(value).__module__.startswith("ratelab")
    return " ".join(map(describe_object, vars(value).values())) if is_settings else repr(value)


def test_the_list_of_variables_is_that_of_the_upstream_binary():
    names = re.findall(rb'envconfig:"([A-Z_]+)"', Path(get_upstream_command()[0]).read_bytes())
    assert len(names) > 100
    of_libraries = {"STATSD_PROTOCOL", "NAME", "PATTERN", "TAGS"}  # gostats, and the fields of a mogrifier
    assert {name.decode() for name in names if b"GOSTATS_" not in name} - of_libraries <= set(UPSTREAM_VARIABLES)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("REDIS_URL=redis://:p%40ss@host:7/2", RedisEndpoint(("host", 7), "", "p@ss", 2)),
        ("REDIS_URL=redis://host?db=3&username=u&password=p", RedisEndpoint(("host", 6379), "u", "p", 3)),
        ("REDIS_URL=redis://u:old@[::1]:7 REDIS_AUTH=:a:b", RedisEndpoint(("::1", 7), "u", "a:b")),
        ("REDIS_URL=host:7 REDIS_SOCKET_TYPE=tcp4 REDIS_TIMEOUT=0", RedisEndpoint(("host", 7))),
    ],
)
def test_redis_addresses_are_parsed(variables, expected):
    assert Settings(dict(pair.split("=", 1) for pair in variables.split())).redis.endpoints == (expected,)


def test_an_acl_user_needs_only_the_commands_and_keys_that_upstream_uses(tmp_path):
    acl = "--user limiter on >s3cret ~edge_* +incrby +expire +select +ping"
    with RedisServer(tmp_path, *acl.split()) as redis:
        settings = {"REDIS_URL": f"redis://limiter:s3cret@localhost:{redis.port}/2", "REDIS_SOCKET_TYPE": "tcp4"}
        with Limiter(tmp_path, RULES, REDIS_TIMEOUT=0, **settings) as limiter:
            limiter.wait_healthy()
            assert limiter.send_requests(3, user="a") == ENFORCED
            assert redis.client.info("keyspace")["db2"]["expires"] == 1

            redis.client.execute_command("ACL", "SETUSER", "limiter", "-expire")
            limiter.send_requests(1, user="b")
            wait_until(lambda: limiter.get_health() == (500, "UNHEALTHY: redis: auth"))
    assert "denies a command" in limiter.stderr.read_text()
    assert "s3cret" not in limiter.stderr.read_text()


def test_health_ignores_a_redis_outage_unless_asked(tmp_path, redis):
    with Limiter(tmp_path, RULES, REDIS_HEALTH_CHECK_ACTIVE_CONNECTION=False, **redis.environment) as limiter:
        limiter.wait_healthy()
        redis.kill()
        wait_until(lambda: limiter.get_health() == (200, "DEGRADED: redis: unreachable"))


def test_a_config_file_beside_the_directory_is_loaded(tmp_path):
    limiter = Limiter(tmp_path, RULES, BACKEND_TYPE="memory", RUNTIME_WATCH_ROOT=True)
    for name in ("config.yaml", "config.yaml.bak", "other.yaml"):
        limiter.config.with_name(name).write_text(RULES.replace("edge", "beside"))
    with limiter:
        assert [line.partition(".")[0] for line in limiter.get_listing()] == ["beside", "edge"]


@pytest.mark.parametrize("settings", [{}, {"LOCAL_CACHE_SIZE_IN_BYTES": 10**6}, {"BACKEND_TYPE": "memory"}], ids=str)
def test_negative_hits_are_refunded(settings, tmp_path, redis):
    refund = build_limit_request(user="a")
    refund["descriptors"][0] |= {"hitsAddend": 9, "isNegativeHits": True}
    with Limiter(tmp_path, RULES, **settings, **redis.environment) as limiter:
        limiter.wait_healthy()
        for _ in range(2):
            assert limiter.post_json(refund).json()["statuses"][0]["limitRemaining"] == 2
            assert limiter.send_requests(3, user="a") == ENFORCED
        assert (
            limiter.get_metrics()['ratelimit_service_rate_limit_total_negative_hits{domain="edge",key1="user"}'] == 18
        )


@pytest.mark.parametrize(
    ("variable", "socket_type", "expected"),
    [
        ("USE_STATSD", socket.SOCK_STREAM, "ratelimit.service.rate_limit.edge.user.over_limit.__zone=a:1|c\n"),
        ("USE_DOG_STATSD", socket.SOCK_DGRAM, "ratelimit.service.rate_limit.edge.user.over_limit:1|c|#zone:a\n"),
    ],
)
def test_statistics_reach_statsd(variable, socket_type, expected, tmp_path):
    with socket.socket(type=socket_type) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        if socket_type == socket.SOCK_STREAM:
            server.listen()
        settings = {variable: True, "STATSD_HOST": "127.0.0.1", "STATSD_PORT": server.getsockname()[1]}
        settings |= {"EXTRA_TAGS": "zone:a", "STATS_FLUSH_INTERVAL": "1h"}
        with Limiter(tmp_path, RULES, BACKEND_TYPE="memory", **settings) as limiter:
            limiter.send_requests(3, user="a")
            limiter.process.terminate()  # which flushes
            with server.accept()[0] if socket_type == socket.SOCK_STREAM else server as source:
                assert expected in source.makefile()

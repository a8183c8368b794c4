"""Settings from environment variables: envoyproxy/ratelimit's, and a few additions."""

import logging
import ssl
from collections.abc import Mapping
from pathlib import Path

from ratelab.algorithms.decision import MODE_VARIABLES, LimiterModes
from ratelab.errors import InputError
from ratelab.limiter.environment import Address, EnvironmentReader, parse_address
from ratelab.limiter.redis_settings import read_redis_settings
from ratelab.limiter.tls import ServerTls, create_client_context
from ratelab.rules.duration import parse_duration

_LOG_LEVELS = {"trace": logging.DEBUG, "debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING}
_LOG_LEVELS |= {"warning": logging.WARNING, "error": logging.ERROR, "fatal": logging.FATAL, "panic": logging.FATAL}
_FOREVER = 10 * 365 * 86400

# Upstream's settings that have no effect here. The start names each one that is set.
_IGNORED_PREFIXES = (
    *("MEMCACHE_", "TRACING_", "USE_DOG_STATSD_MOGRIFIERS", "PROMETHEUS_MAPPER_", "PROMETHEUS_RESPONSE_"),
    *(f"REDIS_{infix}{name}_" for infix in ("", "PERSECOND_") for name in ("POOL", "PIPELINE", "CLUSTER")),
    *("REDIS_STARTUP_", "REDIS_CLOSE_CONNECTION_", "XDS_CLIENT_BACKOFF_", "XDS_CLIENT_MAX_MSG_SIZE_"),
)


class XdsSettings:
    def __init__(self, env: EnvironmentReader) -> None:
        name = "CONFIG_GRPC_XDS_SERVER_URL"
        self.address = parse_address(name, env.get_text(name, "localhost:18000").removeprefix("dns:///"))
        self.node_id = env.get_text("CONFIG_GRPC_XDS_NODE_ID", "default")
        self.node_metadata = env.get_mapping("CONFIG_GRPC_XDS_NODE_METADATA", "=")
        headers = env.get_mapping("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", ":")
        self.headers = {name.lower(): value.strip() for name, value in headers.items()}
        self.retry_interval = env.get_duration("CONFIG_GRPC_XDS_SERVER_CONNECT_RETRY_INTERVAL", "3s")
        self.server_name = env.get_text("CONFIG_GRPC_XDS_SERVER_TLS_SAN") or None
        self.tls: ssl.SSLContext | None = None
        if env.get_flag("CONFIG_GRPC_XDS_SERVER_USE_TLS"):
            names = ("SERVER_TLS_CACERT", "CLIENT_TLS_CERT", "CLIENT_TLS_KEY")
            self.tls = create_client_context(env, *(f"CONFIG_GRPC_XDS_{name}" for name in names))
            self.tls.set_alpn_protocols(["h2"])


class StatsdSettings:
    def __init__(self, env: EnvironmentReader) -> None:
        self.is_datadog = env.get_flag("USE_DOG_STATSD")
        self.address = env.get_text("STATSD_HOST", "localhost"), env.get_integer("STATSD_PORT", 8125, 1, 65535)
        self.tags = env.get_mapping("EXTRA_TAGS", ":")
        self.flush_interval = env.get_duration("STATS_FLUSH_INTERVAL", "10s")


class RuleSettings:
    def __init__(self, env: EnvironmentReader) -> None:
        self.xds = XdsSettings(env) if env.get_choice("CONFIG_TYPE", "file", "grpc_xds_sotw") != "file" else None
        parts = env.get_text("RUNTIME_SUBDIRECTORY"), env.get_text("RUNTIME_APPDIRECTORY", "config")
        root = env.get_text("RUNTIME_ROOT", "/srv/runtime_data/current")
        self.directory = Path(root, *(part.strip("/") for part in parts))
        self.includes_siblings = env.get_flag("RUNTIME_WATCH_ROOT", True)
        self.merge_domains = env.get_flag("MERGE_DOMAIN_CONFIG")
        self.calendar_months = env.get_flag("USE_CALENDAR_MONTH_RATE_LIMIT")
        self.are_optional = env.get_flag("FORCE_START_WITHOUT_INITIAL_CONFIG")
        self.affect_health = env.get_flag("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")


class Settings:
    def __init__(self, variables: Mapping[str, str]) -> None:
        env = EnvironmentReader(variables)
        self.ignored = sorted(name for name, value in variables.items() if value and name.startswith(_IGNORED_PREFIXES))
        if not env.get_flag("RUNTIME_IGNOREDOTFILES", True):  # hidden files are always skipped
            self.ignored.append("RUNTIME_IGNOREDOTFILES")

        self.listeners = _read_listeners(env)
        self.grpc_tls = ServerTls(env) if env.get_flag("GRPC_SERVER_USE_TLS") else None
        self.max_connection_age = env.get_duration("GRPC_MAX_CONNECTION_AGE", "24h", if_zero=_FOREVER)
        self.connection_age_grace = env.get_duration("GRPC_MAX_CONNECTION_AGE_GRACE", "1h", if_zero=_FOREVER)
        self.drain_timeout = env.get_duration("DRAIN_TIMEOUT", "5s", if_zero=0)
        self.workers = env.get_integer("WORKERS", 1, 1, 256)
        self.rules = RuleSettings(env)
        self.modes = LimiterModes(*map(env.get_flag, MODE_VARIABLES))

        uses_redis = env.get_choice("BACKEND_TYPE", "redis", "memory") == "redis"
        self.redis = read_redis_settings(env, "REDIS") if uses_redis else None
        has_second_redis = uses_redis and env.get_flag("REDIS_PERSECOND")
        self.per_second_redis = read_redis_settings(env, "REDIS_PERSECOND") if has_second_redis else None
        self.redis_affects_health = env.get_flag("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")
        self.expiry_jitter = env.get_integer("EXPIRATION_JITTER_MAX_SECONDS", 300, 0)
        self.max_in_flight = env.get_integer("MAX_CALLS_IN_FLIGHT", 4096, 1)
        self.uses_memory = env.get_flag("FALLBACK_TO_MEMORY") or not self.redis
        self.memory_entries = env.get_integer("MEMORY_MAX_ENTRIES", 100_000, 1)
        self.local_cache_bytes = env.get_integer("LOCAL_CACHE_SIZE_IN_BYTES", 0, 0)
        self.clock_offset = env.get_value(
            "CLOCK_OFFSET", "0", _parse_signed_duration, lambda _: True, "Write it as 300ms or -2s."
        )
        if self.workers > 1 and self.uses_memory:
            cause = f"{self.workers} workers would count in separate memory"
            raise InputError("WORKERS", cause, "Use 1, or Redis only.")

        names = ("Limit", "Remaining", "Reset") if env.get_flag("LIMIT_RESPONSE_HEADERS_ENABLED") else ()
        self.limit_headers = tuple(env.get_text(f"LIMIT_{name.upper()}_HEADER", f"RateLimit-{name}") for name in names)
        self.dynamic_metadata = env.get_flag("RESPONSE_DYNAMIC_METADATA")
        self.near_limit_ratio = env.get_value(
            "NEAR_LIMIT_RATIO", "0.8", float, lambda ratio: 0 <= ratio <= 1, "Use 0 to 1."
        )
        self.metrics_path = env.get_text("PROMETHEUS_PATH", "/metrics")
        uses_statsd = env.get_flag("USE_STATSD", not env.get_flag("USE_PROMETHEUS")) or env.get_flag("USE_DOG_STATSD")
        self.statsd = StatsdSettings(env) if uses_statsd and not env.get_flag("DISABLE_STATS") else None
        self.log_level = _LOG_LEVELS[env.get_choice("LOG_LEVEL", "warn", *sorted(_LOG_LEVELS.keys() - {"warn"}))]
        self.log_json = env.get_choice("LOG_FORMAT", "text", "json") == "json"
        self.decision_log = env.get_flag("DECISION_LOG")


def _read_listeners(env: EnvironmentReader) -> dict[str, Address]:
    """Keyed by the variable that sets each address."""
    listeners: dict[str, Address] = {"PORT": env.get_listener("", 8080), "DEBUG_PORT": env.get_listener("DEBUG_", 6070)}
    listeners |= (
        {"GRPC_UDS": path} if (path := env.get_text("GRPC_UDS")) else {"GRPC_PORT": env.get_listener("GRPC_", 8081)}
    )
    if env.get_flag("USE_PROMETHEUS") and not env.get_flag("DISABLE_STATS"):
        listeners["PROMETHEUS_ADDR"] = parse_address("PROMETHEUS_ADDR", env.get_text("PROMETHEUS_ADDR", ":9090"))
    return listeners


def _parse_signed_duration(text: str) -> float:
    return -parse_duration(text[1:]) if text.startswith("-") else parse_duration(text.removeprefix("+"))

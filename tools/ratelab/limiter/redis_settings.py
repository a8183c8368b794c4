"""The settings of one Redis deployment: `REDIS_*` or `REDIS_PERSECOND_*`."""

import socket
import ssl
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, unquote, urlsplit

from ratelab.errors import InputError
from ratelab.limiter.environment import Address, EnvironmentReader, parse_address
from ratelab.limiter.tls import create_client_context

UNLIMITED_CONNECT_TIMEOUT = 60  # for REDIS_TIMEOUT=0, so that an attempt on a dead connection still ends
_FAMILIES = {"unix": socket.AF_UNSPEC, "tcp": socket.AF_UNSPEC, "tcp4": socket.AF_INET, "tcp6": socket.AF_INET6}
_DEFAULT_URLS = {
    "REDIS": "/var/run/nutcracker/ratelimit.sock",
    "REDIS_PERSECOND": "/var/run/nutcracker/ratelimitpersecond.sock",
}


@dataclass(frozen=True)
class RedisEndpoint:
    address: Address
    username: str = ""
    password: str = field(default="", repr=False)
    database: int = 0


@dataclass(frozen=True)
class RedisSettings:
    endpoints: tuple[RedisEndpoint, ...]  # the server, its Sentinels, or some nodes of its cluster
    kind: str = "single"
    sentinel_name: str = ""
    primary: RedisEndpoint = RedisEndpoint("")  # the credentials and database of the primary that Sentinels report
    family: socket.AddressFamily = socket.AF_UNSPEC
    tls: ssl.SSLContext | None = None
    connect_timeout: float = 1
    command_timeout: float = 0.15
    key_prefix: str = ""


def read_redis_settings(env: EnvironmentReader, prefix: str) -> RedisSettings:
    url_name = f"{prefix}_URL"
    kind = env.get_choice(f"{prefix}_TYPE", "single", "sentinel", "cluster")
    socket_type = env.get_choice(f"{prefix}_SOCKET_TYPE", *_FAMILIES)
    url = env.get_text(url_name, _DEFAULT_URLS[prefix]).strip()
    urls = [url] if kind == "single" else [part.strip() for part in url.split(",")]
    sentinel_name = urls.pop(0) if kind == "sentinel" else ""
    if not urls:
        raise InputError(url_name, "names no Sentinel", "Write it as primary-name,host:port,host:port")
    is_unix = kind == "single" and socket_type == "unix" and "://" not in url
    if is_unix and url.rpartition(":")[2].isdigit():
        raise InputError(url_name, "would be used as a unix socket path", f"Set {prefix}_SOCKET_TYPE=tcp.")
    endpoints = [RedisEndpoint(url)] if is_unix else [_parse_url(url_name, part) for part in urls]
    auth, sentinel_auth = env.get_text(f"{prefix}_AUTH"), env.get_text(f"{prefix}_SENTINEL_AUTH")
    primary = _apply_auth(RedisEndpoint("", database=endpoints[0].database), auth)
    if kind == "sentinel":
        endpoints, auth = [replace(endpoint, database=0) for endpoint in endpoints], sentinel_auth
    uses_tls = env.get_flag(f"{prefix}_TLS") or any(part.lower().startswith("rediss://") for part in urls)
    return RedisSettings(
        endpoints=tuple(_apply_auth(endpoint, auth) for endpoint in endpoints),
        kind=kind,
        sentinel_name=sentinel_name,
        primary=primary,
        family=_FAMILIES[socket_type],
        tls=_create_tls_context(env) if uses_tls else None,
        connect_timeout=env.get_duration(f"{prefix}_TIMEOUT", "1s", if_zero=UNLIMITED_CONNECT_TIMEOUT),
        command_timeout=env.get_duration("REDIS_COMMAND_TIMEOUT", "150ms"),
        key_prefix=env.get_text("CACHE_KEY_PREFIX"),
    )


def _parse_url(name: str, text: str) -> RedisEndpoint:
    """An error never quotes a URL, which may hold a password."""
    if not any(character in text for character in "/@?"):
        return RedisEndpoint(parse_address(name, text))
    try:
        url = urlsplit(text)
        query = dict(parse_qsl(url.query))
        if url.scheme in ("redis", "rediss") and url.hostname:
            return RedisEndpoint(
                (url.hostname, url.port or 6379),
                unquote(url.username or "") or query.get("username", ""),
                unquote(url.password or "") or query.get("password", ""),
                int(url.path.strip("/") or query.get("db", "0")),
            )
    except ValueError:
        pass
    fix = "Write it as host:port or redis://user:password@host:port/0, with the password percent-encoded."
    raise InputError(name, "is not a Redis address", fix)


def _apply_auth(endpoint: RedisEndpoint, auth: str) -> RedisEndpoint:
    """`auth` is `password`, `:password` or `user:password`, and takes precedence over the URL."""
    username, password = auth.split(":", 1) if ":" in auth else ("", auth)
    return replace(endpoint, username=username or endpoint.username, password=password or endpoint.password)


def _create_tls_context(env: EnvironmentReader) -> ssl.SSLContext:
    context = create_client_context(env, "REDIS_TLS_CACERT", "REDIS_TLS_CLIENT_CERT", "REDIS_TLS_CLIENT_KEY")
    context.check_hostname = not env.get_flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION")
    return context

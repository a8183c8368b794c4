"""Builders for the parts of a user's Envoy config, for `support.envoy`."""

import json
from pathlib import Path

from support.envoy import build_cluster, build_typed_config

GLOBAL, LOCAL = "envoy.filters.http.ratelimit", "envoy.filters.http.local_ratelimit"
ALWAYS = {"default_value": {"numerator": 100}}
ON = {"filter_enabled": ALWAYS, "filter_enforced": ALWAYS}
HEADERS = {"enable_x_ratelimit_headers": "DRAFT_VERSION_03"}


def build_global_filter(domain, grpc=None, **fields):
    """A field that is None is omitted."""
    service = {"grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}, **(grpc or {})}}
    fields = {name: value for name, value in ({"timeout": "30s"} | fields).items() if value is not None}
    config = build_typed_config(
        "filters.http.ratelimit.v3.RateLimit", domain=domain, rate_limit_service=service, **fields
    )
    return {"name": GLOBAL, "typed_config": config}


def build_local_filter(**fields):
    return {"name": LOCAL, "typed_config": build_local_override(**fields)[LOCAL]}


def build_global_override(**fields):
    return {GLOBAL: build_typed_config("filters.http.ratelimit.v3.RateLimitPerRoute", **fields)}


def build_local_override(**fields):
    return {LOCAL: build_typed_config("filters.http.local_ratelimit.v3.LocalRateLimit", stat_prefix="local", **fields)}


def build_bucket(tokens):
    return {"max_tokens": tokens, "fill_interval": "86400s"}


def build_rate_limit(*actions, **fields):
    return {"actions": list(actions), **fields}


def build_header_action(name, key):
    return {"request_headers": {"header_name": name, "descriptor_key": key}}


def build_generic_key(value):
    return {"generic_key": {"descriptor_value": value}}


def build_route(prefix="/", *rate_limits, per_filter=None):
    action = {"cluster": "echo"} | ({"rate_limits": list(rate_limits)} if rate_limits else {})
    return {"match": {"prefix": prefix}, "route": action, "typed_per_filter_config": per_filter or {}}


def get_connection_manager(listener):
    return listener["filter_chains"][0]["filters"][0]["typed_config"]


def get_virtual_hosts(listener):
    return get_connection_manager(listener)["route_config"]["virtual_hosts"]


def build_clusters(echo_url, limiter_port):
    http2 = build_typed_config(
        "upstreams.http.v3.HttpProtocolOptions", explicit_http_config={"http2_protocol_options": {}}
    )
    options = {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": http2}
    echo_port = int(echo_url.rpartition(":")[2])
    return build_cluster("echo", echo_port), build_cluster(
        "limiter", limiter_port, typed_extension_protocol_options=options
    )


def build_rule(key, value, requests, unit="day", **fields):
    return {"key": key, "value": value, "rate_limit": {"unit": unit, "requests_per_unit": requests}, **fields}


def write_config(name, content):
    """Write JSON, which is also YAML, with one value on each line."""
    Path(name).write_text(json.dumps(content, indent=1))
    return name

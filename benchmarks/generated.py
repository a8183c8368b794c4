"""Rule files, Envoy configs and scenarios of any size, shaped like those of a company with many services."""

import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import yaml

from ratelab.envoy.endpoints import build_socket_address
from ratelab.envoy_config.message import build_extension
from ratelab.envoy_config.routes import GLOBAL_FILTER, GLOBAL_TYPE, LOCAL_FILTER, LOCAL_TYPE

TYPES = "type.googleapis.com/envoy.extensions.filters"
ROUTES_PER_HOST = 20


def generate_rules(endpoints: int, seed: int, rules_per_route: int = 10) -> dict[str, Any]:
    """For each endpoint, a limit for any tenant, and higher ones for the tenants that have a contract."""
    random = Random(seed)

    def generate_limit(minimum: int) -> dict[str, object]:
        return {"unit": random.choice(["second", "minute", "hour"]), "requests_per_unit": random.randint(minimum, 60)}

    def generate_tenant_rules() -> Iterator[dict[str, object]]:
        yield {"key": "tenant", "rate_limit": generate_limit(2)}
        for number in range(1, rules_per_route):
            yield {"key": "tenant", "value": f"t{number}", "rate_limit": generate_limit(20)}

    return {
        "domain": "shop",
        "descriptors": [
            {"key": "endpoint", "value": f"e{index}", "descriptors": [*generate_tenant_rules()]}
            for index in range(endpoints)
        ],
    }


def build_rate_limits(endpoint: int) -> list[dict[str, object]]:
    endpoint_action = {"generic_key": {"descriptor_key": "endpoint", "descriptor_value": f"e{endpoint}"}}
    return [
        {"actions": [endpoint_action, {"request_headers": {"header_name": "x-tenant", "descriptor_key": "tenant"}}]}
    ]


def generate_envoy_config(endpoints: int) -> dict[str, Any]:
    """A route for each endpoint. One in ten also has a local bucket."""

    def build_route(number: int) -> dict[str, object]:
        always = {"default_value": {"numerator": 100}}
        bucket = {
            "@type": f"{TYPES}.http.local_ratelimit.v3.LocalRateLimit",
            "stat_prefix": "local",
            "token_bucket": {"max_tokens": 500, "tokens_per_fill": 500, "fill_interval": "1s"},
            "filter_enabled": always,
            "filter_enforced": always,
        }
        return {
            "match": {"path_separated_prefix": f"/v1/e{number}"},
            "route": {"cluster": "api", "rate_limits": build_rate_limits(number)},
            "typed_per_filter_config": {} if number % 10 else {LOCAL_FILTER: bucket},
        }

    hosts = [
        {
            "name": f"service{first}",
            "domains": [f"service{first}.example.com"],
            "routes": [build_route(number) for number in range(first, min(first + ROUTES_PER_HOST, endpoints))],
        }
        for first in range(0, endpoints, ROUTES_PER_HOST)
    ]
    limiter = {"grpc_service": {"envoy_grpc": {"cluster_name": "limiter"}}}
    manager = build_extension(
        "http",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="edge",
        http_filters=[
            build_extension(LOCAL_FILTER, LOCAL_TYPE, stat_prefix="local"),
            build_extension(GLOBAL_FILTER, GLOBAL_TYPE, domain="shop", timeout="0.25s", rate_limit_service=limiter),
            build_extension("router", "filters.http.router.v3.Router"),
        ],
        route_config={"virtual_hosts": hosts},
    )
    listener = {"address": build_socket_address("0.0.0.0", 8080), "filter_chains": [{"filters": [manager]}]}
    clusters = [{"name": "api"}, {"name": "limiter", "http2_protocol_options": {}}]
    return {"static_resources": json.loads(json.dumps({"listeners": [listener], "clusters": clusters}))}


def generate_scenario(rule_file: Path, endpoints: int, classes: int, clients: int) -> dict[str, Any]:
    """The classes are distributed evenly over the routes."""
    return {
        "rules": rule_file.name,
        "routes": [
            {"path_separated_prefix": f"/v1/e{index}", "rate_limits": build_rate_limits(index)}
            for index in range(endpoints)
        ],
        "traffic": {
            "rate": "500/s",
            "duration": "5s",
            "mix": {
                f"e{index}": {"path": f"/v1/e{index}", "clients": clients, "headers": {"x-tenant": "t{client}"}}
                for index in range(0, endpoints, endpoints // classes)
            },
        },
        "expect": {"error": 0},
    }


def write_yaml(path: Path, content: dict[str, Any]) -> Path:
    without_aliases = json.loads(json.dumps(content))
    path.write_text(yaml.dump(without_aliases, Dumper=yaml.CSafeDumper, sort_keys=False))
    return path

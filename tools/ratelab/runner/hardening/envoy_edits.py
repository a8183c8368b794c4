"""Expresses a mitigation in Envoy's own configuration."""

from typing import Any

from ratelab.envoy_config.config import EntryPoint, EnvoyConfig
from ratelab.envoy_config.message import TYPE_PREFIX, Message, build_extension, build_message, build_typed_config
from ratelab.envoy_config.routes import GLOBAL_TYPE, LOCAL_TYPE, ConfigRoute, LimitFilter
from ratelab.runner.hardening.mitigations import Mitigation

BACKSTOP_FILTER = "envoy.filters.http.local_ratelimit.backstop"
_FILTER_CONFIG = f"{TYPE_PREFIX}envoy.config.route.v3.FilterConfig"


def apply_to_config(config: EnvoyConfig, mitigation: Mitigation) -> None:
    """Change `config` in place."""
    for limit_filter in config.global_filters:
        _apply_lab_keys(limit_filter.config, config.clusters, mitigation.lab)
    for entry_point in config.entry_points:
        own_routes = {index: route for index, route in enumerate(config.routes) if route in entry_point.routes}
        if backstops := {
            own_routes[index]: bucket for index, bucket in mitigation.backstops.items() if index in own_routes
        }:
            _add_backstops(entry_point, backstops)
        if closed := [own_routes[index] for index in mitigation.closed_routes if index in own_routes]:
            for limit_filter in entry_point.limit_filters:
                if enabled := [
                    route for route in closed if not limit_filter.is_local and route.is_enabled(limit_filter)
                ]:
                    _close_routes(entry_point, limit_filter, enabled)


def _apply_lab_keys(filter_config: Message, clusters: dict[str, Message], lab: dict[str, Any]) -> None:
    service = filter_config.get_message("rate_limit_service", "grpc_service")
    if "timeout" in lab:
        filter_config["timeout"] = lab["timeout"]
    if "on_failure" in lab:
        _set_failure_mode(filter_config, lab["on_failure"] == "closed")
    if "retry_policy" in lab:
        service["retry_policy"] = build_message(lab["retry_policy"])
    cluster = clusters.get(str(service.get_message("envoy_grpc").get("cluster_name")), Message())
    for key, value in build_message(lab.get("limiter_cluster", {})).items():
        # The user's other circuit breakers stay as they are.
        if key == "circuit_breakers" and (thresholds := cluster.get_message(key).get_messages("thresholds")):
            thresholds[0].update(value["thresholds"][0])
        else:
            cluster[key] = value


def _set_failure_mode(filter_config: Message, is_closed: bool) -> None:
    filter_config["failure_mode_deny"] = is_closed
    if "failure_mode_deny_percent" in filter_config:  # It outranks the flag.
        filter_config["failure_mode_deny_percent"]["default_value"] = Message({"numerator": 100 * is_closed})


def _add_backstops(entry_point: EntryPoint, buckets: dict[ConfigRoute, dict[str, Any]]) -> None:
    first_global = next(item for item in entry_point.limit_filters if not item.is_local)
    _insert_filter(entry_point, first_global, 0, build_extension(BACKSTOP_FILTER, LOCAL_TYPE, stat_prefix="backstop"))
    always = {"default_value": {"numerator": 100}}
    for route, bucket in buckets.items():
        route.route.setdefault("typed_per_filter_config", Message())[BACKSTOP_FILTER] = build_typed_config(
            LOCAL_TYPE, stat_prefix="backstop", token_bucket=bucket, filter_enabled=always, filter_enforced=always
        )


def _close_routes(entry_point: EntryPoint, limit_filter: LimitFilter, routes: list[ConfigRoute]) -> None:
    """Envoy has no failure mode for each route, so these routes use a copy of the filter that fails closed."""
    name, config = f"{limit_filter.name}.closed", limit_filter.config.copy_deeply()
    _set_failure_mode(config, True)
    _insert_filter(entry_point, limit_filter, 1, Message({"name": name, "disabled": True, "typed_config": config}))
    for route in routes:
        override = route.get_override(limit_filter).copy_deeply() or build_typed_config(f"{GLOBAL_TYPE}PerRoute")
        overrides = route.route.setdefault("typed_per_filter_config", Message())
        overrides[limit_filter.name] = Message({"@type": _FILTER_CONFIG, "disabled": True})
        overrides[name] = override


def _insert_filter(entry_point: EntryPoint, neighbor: LimitFilter, offset: int, item: Message) -> None:
    filters = entry_point.manager.get_messages("http_filters")
    filters.insert(filters.index(neighbor.item) + offset, item)
    entry_point.manager["http_filters"] = filters

"""Lints the filters and routes of a config: settings that Envoy accepts, but that are probably mistakes."""

import json
from collections.abc import Iterator

from ratelab.envoy_config.config import EntryPoint, EnvoyConfig
from ratelab.envoy_config.message import Message
from ratelab.envoy_config.routes import GLOBAL_FILTER, ConfigRoute, LimitFilter
from ratelab.rules import Finding

_ENABLE_FIX = "Give both filter_enabled and filter_enforced {default_value: {numerator: 100}}."
_PATH_FIELDS = ("prefix", "path", "path_separated_prefix", "safe_regex", "path_match_policy")


def lint_envoy_config(config: EnvoyConfig) -> Iterator[Finding]:
    for entry_point in config.entry_points:
        yield from _find_duplicate_filters(entry_point)
        for item in (item for item in entry_point.limit_filters if not item.is_local):
            yield from _lint_global_filter(config, item.config)
        for host in entry_point.manager.get_message("route_config").get_messages("virtual_hosts"):
            yield from _find_unread_limits(entry_point, host)
        for route in entry_point.routes:
            yield from _lint_precedence(route)
            yield from _lint_actions(entry_point, route)
            for _, local_config in route.local_configs:
                yield from _lint_fractions(config, local_config, is_local=True)


def find_shadowed_routes(config: EnvoyConfig) -> Iterator[Finding]:
    """Only where an earlier route has a matching prefix or path, and the same conditions or none."""
    earlier: dict[tuple[int, str, str, bool], ConfigRoute] = {}
    for route in config.routes:
        match, path = route.match, route.path_text
        conditions = json.dumps({key: value for key, value in match.items() if key not in _PATH_FIELDS})
        is_literal = not match.keys() & {"safe_regex", "path_match_policy"} and match.get_bool("case_sensitive", True)
        covering = [(path[:end], True) for end in range(1, len(path) + 1)] if is_literal else [("/", True)]
        covering += [(path, False)] if "path" in match else []
        keys = [(id(route.host), other, *prefix) for other in ("{}", conditions) for prefix in covering]
        if shadowing := next(filter(None, map(earlier.get, keys)), None):
            cause = f"{shadowing.label} comes first and matches every request to {route.label}"
            yield Finding("shadowed-route", route.route.where, cause, "Swap the two.")
        if match.keys() & {"prefix", "path"} and "runtime_fraction" not in match:
            earlier.setdefault((id(route.host), conditions, path, "prefix" in match), route)


def _lint_global_filter(envoy: EnvoyConfig, config: Message) -> Iterator[Finding]:
    service, denies = config.get_message("rate_limit_service", "grpc_service"), envoy.get_deny_fraction(config)
    cluster = envoy.clusters.get(name := str(service.get_message("envoy_grpc").get("cluster_name")))
    if cluster and not uses_http2(cluster):
        cause = f"the cluster {name} does not use HTTP/2, so every request to the limiter fails"
        yield Finding("limiter-without-http2", cluster.where, cause, "Add http2_protocol_options.")
    if config.get_bool("failure_mode_deny") and not denies:
        cause = "failure_mode_deny_percent overrides failure_mode_deny, so the proxy fails open"
        yield Finding("failure-mode-conflict", config.where, cause, "Make the two agree, or keep one.")
    if denies and "status_on_error" not in config:
        cause = "without the limiter, requests are rejected with 500, as if the API had failed"
        yield Finding("failure-status", config.where, cause, "Set status_on_error: {code: 503}.")
    if "timeout" not in config:
        cause = "the filter sets no timeout, so a limiter request that takes over 20 ms gets no decision"
        fix = "Move grpc_service.timeout beside domain." if "timeout" in service else "Set timeout beside domain."
        yield Finding("default-timeout", config.where, cause, fix)
    yield from _lint_fractions(envoy, config, is_local=False)


def uses_http2(cluster: Message) -> bool:
    return any("http2_protocol_options" in message for message in cluster.iterate_messages())


def _lint_fractions(envoy: EnvoyConfig, config: Message, is_local: bool) -> Iterator[Finding]:
    fractions = zip(("filter_enabled", "filter_enforced"), envoy.get_fractions(config, is_local), strict=True)
    if keys := " and ".join(key for key, fraction in fractions if not fraction):
        subject = "this local bucket" if is_local else "the rate limit filter"
        yield Finding("not-enforced", config.where, f"{subject} rejects nothing, with {keys} at 0%", _ENABLE_FIX)


def _find_duplicate_filters(entry_point: EntryPoint) -> Iterator[Finding]:
    first_configs: dict[tuple[object, ...], Message] = {}
    for _, item, config in (item for item in entry_point.limit_filters if not item.is_local):
        domain, stage = config.get("domain"), config.get_int("stage")
        key = domain, stage, config.get("request_type", "both"), str(config.get("rate_limits"))
        if not item.get_bool("disabled") and (first := first_configs.setdefault(key, config)) is not config:
            cause = f"the filter at {first.where} also has the domain {domain} and stage {stage}"
            fix = "Each request is counted twice, which halves every limit. Remove one, or change its stage."
            yield Finding("duplicate-filter", config.where, cause, fix)


def _find_unread_limits(entry_point: EntryPoint, host: Message) -> Iterator[Finding]:
    filters, routes = entry_point.limit_filters, host.get_messages("routes")
    names = {item.get("name") for item in entry_point.manager.get_messages("http_filters")}
    stages = {item.config.get_int("stage") for item in filters if not item.is_local or "descriptors" in item.config}
    for scope in (host, *routes):
        for name in (overrides := scope.get_message("typed_per_filter_config")):
            config = overrides.get_message(name)
            if name not in names and "ratelimit.v3." in config.type_name:
                cause = f"no item of http_filters is named {name}, so this does nothing"
                yield Finding("unread-limit", config.where, cause, "Add the filter before the router, under that name.")
            elif "descriptors" in config:
                stages.add(config.get_int("stage"))
    for parent in (host, *(route.get_message("route") for route in routes)):
        for limit in parent.get_messages("rate_limits"):
            if not stages:
                cause = "no filter reads these rate_limits, so they do nothing"
                yield Finding("unread-limit", limit.where, cause, f"Add {GLOBAL_FILTER} before the router.")
            elif (stage := limit.get_int("stage")) not in stages:
                cause = f"no filter has stage {stage}, so this rate_limits item does nothing"
                fix = f"Set its stage to {min(stages)}, or add a filter with stage: {stage}."
                yield Finding("stage-without-filter", limit.where, cause, fix)


def _lint_precedence(route: ConfigRoute) -> Iterator[Finding]:
    own_limits = route.action.get_messages("rate_limits")
    for item in (item for item in route.filters if not item.is_local and route.is_enabled(item)):
        override = route.get_override(item)
        embedded = override.get_messages("rate_limits") or item.config.get_messages("rate_limits")
        if not route.action and _is_meant_to_be_limited(route, item, bool(embedded)):
            cause = f"Envoy responds to {route.label} directly, and never calls the limiter for such a route"
            yield Finding("direct-response", route.route.where, cause, "Route it to a cluster, or use a local bucket.")
        elif own_limits and embedded:
            cause = f"these rate_limits are ignored, since those at {embedded[0].where} take precedence"
            yield Finding(
                "overridden-limit", own_limits[0].where, cause, "Keep all of a route's rate_limits in one list."
            )
        elif own_limits and route.host.get("rate_limits") and route.get_host_mode(override) == "OVERRIDE":
            cause = f"{route.label} sets rate_limits, so the virtual host's do not apply to it"
            fix = "For both, set vh_rate_limits: INCLUDE in the route's typed_per_filter_config for this filter."
            yield Finding("overridden-limit", own_limits[0].where, cause, fix)
        # A route with its own bucket, or with an empty list, is probably meant to have no global limit.
        is_exempt = "rate_limits" in route.action or any(
            local.get_override(route.route) for local, _ in route.local_configs
        )
        is_configured = own_limits or item.get_override(route.route) or route.action.get("include_vh_rate_limits")
        if route.global_limits and is_exempt and not is_configured:
            cause = f"the rate_limits of the virtual host, or of the filter, also limit {route.label}"
            fix = "Move them to their routes, or set vh_rate_limits: IGNORE in this one's typed_per_filter_config."
            yield Finding("inherited-limit", route.route.where, cause, fix)


def _is_meant_to_be_limited(route: ConfigRoute, item: LimitFilter, has_embedded_limits: bool) -> bool:
    """One direct response among forwarded routes, such as a health check, is probably meant to be exempt."""
    if item.get_override(route.route).get("rate_limits"):
        return True
    is_limited = has_embedded_limits or bool(route.host.get("rate_limits"))
    return is_limited and not any("route" in other for other in route.host.get_messages("routes"))


def _lint_actions(entry_point: EntryPoint, route: ConfigRoute) -> Iterator[Finding]:
    manager = entry_point.manager
    trusts_client = not (manager.get_bool("use_remote_address") or "original_ip_detection_extensions" in manager)
    local_limits = (
        limit
        for _, config in route.local_configs
        if "descriptors" in config
        for limit in route.get_local_limits(config)
    )
    for limit in (*route.global_limits, *local_limits):
        if "hits_addend" in limit.message and not limit.is_embedded:
            cause = "hits_addend is ignored on a route action or a virtual host, so each request costs 1"
            fix = "Move these rate_limits under typed_per_filter_config."
            yield Finding("ignored-cost", limit.message.locate_field("hits_addend"), cause, fix)
        for action in (action for action in limit.actions if trusts_client and action.kind.endswith("remote_address")):
            cause = "the address comes from x-forwarded-for, so at the edge each client can choose its address"
            fix = "Set use_remote_address: true, unless a trusted proxy is in front."
            yield Finding("client-chosen-address", action.settings.where, cause, fix)

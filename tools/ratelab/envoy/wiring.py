"""Rewrites the wiring of a user's config, so that it reaches the lab and nothing else."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ratelab.echo import AUTH_HEADER
from ratelab.envoy import dispatcher
from ratelab.envoy.dispatcher import API_CLUSTER, DISPATCHER, ORIGINAL_DESTINATION
from ratelab.envoy.endpoints import CERTIFICATE_PATH, Address, build_assignment, build_cluster
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.linter import uses_http2
from ratelab.envoy_config.message import Message, build_extension, build_message
from ratelab.envoy_config.unsupported import reject_external_references
from ratelab.formatting import format_list
from ratelab.load.request import JWT_KEY, encode_base64url

LIMITER_CLUSTER = "ratelab-limiter"
_LISTENER_FIELDS = {
    *("name", "filter_chains", "default_filter_chain", "listener_filters", "metadata"),
    *("listener_filters_timeout", "continue_on_listener_filters_timeout", "per_connection_buffer_limit_bytes"),
    "traffic_direction",
}
_LIMITER_CLUSTER_FIELDS = {
    *("name", "connect_timeout", "health_checks", "outlier_detection", "circuit_breakers", "preconnect_policy"),
    *("lb_policy", "load_balancing_policy", "round_robin_lb_config", "least_request_lb_config", "common_lb_config"),
    *("typed_extension_protocol_options", "http2_protocol_options", "common_http_protocol_options"),
    *("max_requests_per_connection", "upstream_connection_options", "per_connection_buffer_limit_bytes"),
    *("close_connections_on_host_health_failure", "ignore_health_on_host_removal"),
}
_REMOVED_FIELDS = {
    *("access_log", "access_log_options", "upstream_log", "tracing", "request_mirror_policies", "event_log_path"),
    *("event_logger", "event_service", "local_cluster_rate_limit", "locality_weighted_lb_config", "vhds"),
    "transport_socket_match_criteria",
}
# They read or set the connection's real addresses, or serve Istio's telemetry.
_WIRING_FILTERS = (
    *(ORIGINAL_DESTINATION, "original_dst", "original_src", "proxy_protocol", "listener.proxy_protocol"),
    *("istio.metadata_exchange", "istio.stats", "istio.alpn", "peer_metadata", "istio_authn"),
)


class Wiring(NamedTuple):
    listener: Address
    admin: Address
    limiters: Sequence[Address]
    apis: Sequence[Address]
    limiter_health_ports: Sequence[int] = ()
    """The HTTP port of each limiter."""


def rewire_config(source: EnvoyConfig, wiring: Wiring) -> EnvoyConfig:
    """A copy whose `entry_points` are still the user's. `dump_bootstrap` completes it."""
    names = [name for item in source.list_filters() if (name := str(item.get("name"))).endswith(_WIRING_FILTERS)]
    config = source.drop_filters(names)
    for listener in config.listeners:
        if listener.pop("filter_chain_matcher", None):  # Its inputs are arbitrary, so the dispatcher cannot satisfy it.
            for port, chain in enumerate(listener.get_messages("filter_chains"), 1):
                chain["filter_chain_match"] = Message({"destination_port": port})
            config.changes.append(f"In {listener['name']}, a port for each filter chain replaces filter_chain_matcher.")
    _remove_outputs(config)
    _stub_authentication(config)
    tls_chains = [chain for listener in config.listeners for chain in _rewire_listener(listener)]
    reject_external_references(config)
    for chain in tls_chains:
        source_file = {"filename": CERTIFICATE_PATH}
        certificate = {"certificate_chain": source_file, "private_key": source_file}
        context = {"tls_certificates": [certificate], "alpn_protocols": ["h2", "http/1.1"]}
        chain["transport_socket"] = build_extension(
            "tls", "transport_sockets.tls.v3.DownstreamTlsContext", common_tls_context=context
        )
    listener_names = format_list(str(listener["name"]) for listener in config.listeners)
    config.changes.append(f"Listeners are in-process, behind the lab's port: {listener_names}.")
    config.changes += ["TLS uses the lab's certificate, and asks for no client certificate."] if tls_chains else []
    _rewire_clusters(config, wiring, creates_missing=source.original is None)
    return config


def dump_bootstrap(config: EnvoyConfig, wiring: Wiring) -> Message:
    """The whole config of one proxy, from the result of `rewire_config`."""
    limiters = (config.clusters.get(name) for name in list_limiter_clusters(config))
    # The probe warms the user's own connections, unless they cannot work.
    probed = next((cluster for cluster in limiters if cluster and uses_http2(cluster)), None)
    clusters = [
        *config.clusters.values(),
        *dispatcher.build_dispatcher_clusters(config.entry_points),
        *([] if probed else [build_cluster(LIMITER_CLUSTER, wiring.limiters, is_http2=True)]),
    ]
    listener = dispatcher.build_dispatcher(
        config.entry_points, wiring.listener, probed["name"] if probed else LIMITER_CLUSTER
    )
    layers = [
        layer
        for layer in config.bootstrap.get_message("layered_runtime").get_messages("layers")
        if "static_layer" in layer
    ]
    return build_message(
        config.bootstrap
        | {
            "admin": {"address": wiring.admin},
            "bootstrap_extensions": [build_extension("internal", "bootstrap.internal_listener.v3.InternalListener")],
            "stats_config": {"stats_matcher": {"exclusion_list": {"patterns": [{"prefix": f"http.{DISPATCHER}."}]}}},
            "layered_runtime": {"layers": [*layers, {"name": DISPATCHER, "admin_layer": {}}]},
            "static_resources": {"listeners": [listener, *config.listeners], "clusters": clusters},
        }
    )


def list_limiter_clusters(config: EnvoyConfig) -> list[str]:
    services = (
        item.config.get_message("rate_limit_service", "grpc_service", "envoy_grpc") for item in config.global_filters
    )
    return list(dict.fromkeys(str(service["cluster_name"]) for service in services if "cluster_name" in service))


def _remove_outputs(config: EnvoyConfig) -> None:
    limiter_services = [item.config.get_message("rate_limit_service", "grpc_service") for item in config.global_filters]
    removed: dict[str, None] = {}
    for message in config.bootstrap.get_message("static_resources").iterate_messages():
        for field in message.keys() & _REMOVED_FIELDS:
            removed[field] = None
            del message[field]
        if message.pop("google_grpc", None) is not None:
            is_limiter = any(message is service for service in limiter_services)
            message["envoy_grpc"] = Message({"cluster_name": "ratelimit" if is_limiter else API_CLUSTER})
            removed["google_grpc"] = None
    if removed:
        config.changes.append(f"Removed: {', '.join(sorted(removed))}.")


def _stub_authentication(config: EnvoyConfig) -> None:
    key_set = json.dumps({"keys": [{"kty": "oct", "alg": "HS256", "k": encode_base64url(JWT_KEY)}]})
    settings_header = {"key": AUTH_HEADER, "value": f"%REQ({AUTH_HEADER})%"}
    for message in config.bootstrap.find_by_type(".JwtAuthentication", ".http.ext_authz.v3.ExtAuthz"):
        for name in (providers := message.get_message("providers")):
            provider = providers.get_message(name)
            provider.pop("remote_jwks", None)
            provider["local_jwks"] = Message({"inline_string": key_set})
            if provider.keys() & {"from_headers", "from_params", "from_cookies"}:
                headers = [
                    item
                    for item in provider.get_messages("from_headers")
                    if str(item.get("name")).lower() != "authorization"
                ]
                provider["from_headers"] = [*headers, Message({"name": "authorization", "value_prefix": "Bearer "})]
            config.changes.append(f"The JWT provider {name} has the lab's key, and reads the Authorization header.")
        if "grpc_service" in message:
            service = message.get_message("grpc_service")
            service.update(
                build_message({"envoy_grpc": {"cluster_name": API_CLUSTER}, "initial_metadata": [settings_header]})
            )
        elif "http_service" in message:
            service = message.get_message("http_service")
            service.get_message("server_uri")["cluster"] = API_CLUSTER
            service["authorization_request"] = build_message({"headers_to_add": [settings_header]})
            message.pop("allowed_headers", None)
        if message.keys() & {"grpc_service", "http_service"}:
            config.changes.append("ext_authz calls a stub that allows every request.")


def _rewire_listener(listener: Message) -> list[Message]:
    """Returns its filter chains that terminate TLS."""
    for field in listener.keys() - _LISTENER_FIELDS:
        del listener[field]
    restore_addresses = build_extension(ORIGINAL_DESTINATION, "filters.listener.original_dst.v3.OriginalDst")
    listener["listener_filters"] = [restore_addresses, *listener.get_messages("listener_filters")]
    listener["internal_listener"] = Message()
    chains = listener.get_messages("filter_chains") + listener.get_messages("default_filter_chain")
    for chain in chains:
        chain.pop("use_proxy_proto", None)
    return [chain for chain in chains if any(chain.pop("transport_socket", Message()).find_by_type("TlsContext"))]


def _rewire_clusters(config: EnvoyConfig, wiring: Wiring, creates_missing: bool) -> None:
    limiter_names, names = list_limiter_clusters(config), list(config.clusters)
    if creates_missing:
        names += _list_referenced_clusters(config)
    upstream_names = [name for name in dict.fromkeys(names) if name not in (*limiter_names, API_CLUSTER)]
    limiters = [_rewire_limiter_cluster(name, config.clusters.get(name), wiring) for name in limiter_names]
    upstreams = [build_cluster(name, wiring.apis) for name in (*upstream_names, API_CLUSTER)]
    config.clusters = {cluster["name"]: cluster for cluster in (*limiters, *upstreams)}
    if upstream_names:
        config.changes.append(f"The echo API serves the cluster {format_list(upstream_names)}.")
    if limiter_names:
        config.changes.append(f"The lab's limiters serve the cluster {format_list(limiter_names)}, without TLS.")


def _list_referenced_clusters(config: EnvoyConfig) -> list[str]:
    names: list[Any] = []
    for message in (message for listener in config.listeners for message in listener.iterate_messages()):
        names.append(message.get("cluster") or message.get("cluster_name"))
        names += (item.get("name") for item in message.get_message("weighted_clusters").get_messages("clusters"))
    return [name for name in names if isinstance(name, str)]


def _rewire_limiter_cluster(name: str, source: Message | None, wiring: Wiring) -> Message:
    if source is None:
        source = build_cluster(name, [], is_http2=True)
    cluster = Message(
        {field: value for field, value in source.items() if field in _LIMITER_CLUSTER_FIELDS}, source.where
    )
    if cluster.get("lb_policy") == "CLUSTER_PROVIDED":
        del cluster["lb_policy"]
    for options in cluster.find_by_type(".HttpProtocolOptions"):
        if automatic := options.pop("auto_config", None):  # It needs TLS.
            options["explicit_http_config"] = Message(
                {"http2_protocol_options": automatic.get_message("http2_protocol_options")}
            )
    cluster.update(alt_stat_name="ratelimit", load_assignment=build_assignment(name, wiring.limiters))
    if any("http_health_check" in check for check in cluster.get_messages("health_checks")):
        endpoints = (
            message
            for message in cluster["load_assignment"].iterate_messages()
            if "address" in message and "port_value" not in message
        )
        for endpoint, port in zip(endpoints, wiring.limiter_health_ports, strict=False):
            endpoint["health_check_config"] = Message({"port_value": port})
    return cluster

"""The only listener with a port in a proxy that runs a user's config.

It passes each request to one of the user's filter chains, over an in-process connection that has the destination
address, server name and protocol which that chain matches, and the source address of the request's traffic class.
"""

from typing import Any

from ratelab.echo import STATS_PATH
from ratelab.envoy.endpoints import Address, build_assignment, build_cluster
from ratelab.envoy_config.config import EntryPoint
from ratelab.envoy_config.message import Message, build_extension, build_message, build_typed_config
from ratelab.envoy_config.routes import GLOBAL_TYPE
from ratelab.scenario.traffic import ADDRESS_HEADER, LISTENER_HEADER
from ratelab.services import PROBE_DOMAIN, PROBE_PATH

DISPATCHER = "ratelab"
API_CLUSTER = "ratelab-api"
ORIGINAL_DESTINATION = "envoy.filters.listener.original_dst"
_PROBE_CLUSTER = "ratelab-probe"


def build_dispatcher(entry_points: list[EntryPoint], address: Address, limiter_cluster: str) -> Message:
    """A request goes to the chain that it names, else to one whose server names have its host, else to the first."""
    routes = [_build_probe_route(), {"match": {"path": STATS_PATH}, "route": {"cluster": API_CLUSTER}}]
    conditions = [(entry, LISTENER_HEADER, {"exact": entry.name}) for entry in entry_points]
    conditions += [
        (entry, ":authority", {"suffix": name[1:]} if name.startswith("*") else {"exact": name})
        for entry in entry_points
        for name in entry.server_names
    ]
    for entry_point, header, string_match in conditions:
        routes += _build_routes(entry_point, {"headers": [{"name": header, "string_match": string_match}]})
    routes += _build_routes(entry_points[0], {})
    service = {"grpc_service": {"envoy_grpc": {"cluster_name": limiter_cluster}}}
    probe_filter = build_extension(
        "probe",
        GLOBAL_TYPE,
        domain=PROBE_DOMAIN,
        timeout="5s",
        enable_x_ratelimit_headers="DRAFT_VERSION_03",
        rate_limit_service=service,
    )
    manager = build_extension(
        DISPATCHER,
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix=DISPATCHER,
        generate_request_id=False,
        max_request_headers_kb=8192,
        http_filters=[
            _build_source_filter(),
            Message(probe_filter | {"disabled": True}),
            build_extension("router", "filters.http.router.v3.Router", suppress_envoy_headers=True),
        ],
        route_config={"virtual_hosts": [{"name": DISPATCHER, "domains": ["*"], "routes": routes}]},
    )
    return build_message({"name": DISPATCHER, "address": address, "filter_chains": [{"filters": [manager]}]})


def build_dispatcher_clusters(entry_points: list[EntryPoint]) -> list[Message]:
    """The probe's cluster has no endpoint, so a probe that fails open reaches no upstream."""
    clusters = [_build_entry_cluster(entry, is_http2) for entry in entry_points for is_http2 in (False, True)]
    return [*clusters, Message({"name": _PROBE_CLUSTER})]


def _build_probe_route() -> dict[str, Any]:
    limit = {"actions": [{"generic_key": {"descriptor_key": "probe", "descriptor_value": "probe"}}]}
    override = build_typed_config(f"{GLOBAL_TYPE}PerRoute", rate_limits=[limit])
    return {
        "match": {"path": PROBE_PATH},
        "route": {"cluster": _PROBE_CLUSTER},
        "typed_per_filter_config": {"probe": override},
    }


def _build_source_filter() -> Message:
    values = [
        {
            "object_key": f"{ORIGINAL_DESTINATION}.remote_ip",
            "format_string": {"text_format_source": {"inline_string": text}, "omit_empty_values": True},
            "shared_with_upstream": "ONCE",
            "skip_if_empty": True,
        }
        for text in ("127.0.0.1:1", f"%REQ({ADDRESS_HEADER})%")
    ]
    return build_extension("source", "filters.http.set_filter_state.v3.Config", on_request_headers=values)


def _build_routes(entry_point: EntryPoint, conditions: dict[str, Any]) -> list[dict[str, Any]]:
    codec = str(entry_point.manager.get("codec_type", "AUTO")).upper()
    scheme = {"header": {"key": "x-forwarded-proto", "value": "https"}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}
    protocols: list[tuple[dict[str, Any], bool]] = [({"grpc": {}}, codec != "HTTP1"), ({}, codec == "HTTP2")]
    return [
        {
            "match": {"prefix": "/", **conditions, **grpc},
            "route": {"cluster": _get_cluster_name(entry_point, is_http2), "timeout": "0s"},
            "request_headers_to_add": [scheme] if entry_point.has_tls else [],
        }
        for grpc, is_http2 in protocols
    ]


def _get_cluster_name(entry_point: EntryPoint, is_http2: bool) -> str:
    return f"{DISPATCHER}-{entry_point.name}-{'http2' if is_http2 else 'http1'}"


def _build_entry_cluster(entry_point: EntryPoint, is_http2: bool) -> Message:
    name = _get_cluster_name(entry_point, is_http2)
    # Each source address has its own connections, so idle ones must go.
    cluster = build_cluster(name, [], is_http2, common_http_protocol_options={"idle_timeout": "2s"})
    cluster["load_assignment"] = build_assignment(
        name,
        [{"envoy_internal_address": {"server_listener_name": entry_point.listener["name"]}}],
        metadata={"filter_metadata": {ORIGINAL_DESTINATION: {"local": entry_point.destination}}},
    )
    socket = build_extension("raw", "transport_sockets.raw_buffer.v3.RawBuffer")
    if entry_point.has_tls:
        protocols = entry_point.chain.get_message("filter_chain_match").get_list("application_protocols")
        socket = build_extension(
            "tls",
            "transport_sockets.tls.v3.UpstreamTlsContext",
            sni="".join(entry_point.server_names[:1]).replace("*", "ratelab"),
            common_tls_context={"alpn_protocols": ["h2" if is_http2 else "http/1.1", *protocols]},
        )
    cluster["transport_socket"] = build_extension(
        "internal",
        "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
        passthrough_metadata=[{"name": ORIGINAL_DESTINATION, "kind": {"host": {}}}],
        transport_socket=socket,
    )
    return cluster

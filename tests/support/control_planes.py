"""Config dumps in the form that Istio, Contour and Envoy Gateway give them. Each limits `x-user` in the domain edge."""

import re

from support.envoy import build_listener, build_typed_config
from support.envoy_config import (
    GLOBAL,
    build_global_filter,
    build_global_override,
    build_header_action,
    build_rate_limit,
    build_route,
    get_connection_manager,
)
from support.production import build_filter

PRIVATE_KEY = "zq9-private-key"
_ADS = {"ads": {}, "resource_api_version": "V3"}
_BY_USER = build_rate_limit(build_header_action("x-user", "user"))
_TLS_INSPECTOR = {"name": "tls", "typed_config": build_typed_config("filters.listener.tls_inspector.v3.TlsInspector")}


def to_camel_case(value):
    if isinstance(value, dict):
        converted = {key: re.sub("_([a-z])", lambda match: match[1].upper(), key) for key in value if "." not in key}
        return {converted.get(key, key): to_camel_case(item) for key, item in value.items()}
    return [to_camel_case(item) for item in value] if isinstance(value, list) else value


def build_dump(listeners, route_tables=(), filters=()):
    def build_section(name, **fields):
        return {"@type": f"type.googleapis.com/envoy.admin.v3.{name}ConfigDump", **fields}

    def add_type(type_name, resource):
        return {"@type": f"type.googleapis.com/envoy.config.{type_name}", **resource}

    clusters = [
        {"name": name, "type": "EDS", "eds_cluster_config": {"eds_config": _ADS}, "http2_protocol_options": {}}
        for name in ("echo", "limiter", "unused")
    ]
    bootstrap = {"node": {"id": "pod", "cluster": "mesh"}, "dynamic_resources": {"lds_config": _ADS}}
    secret = {"name": "default", "tls_certificate": {"private_key": {"inline_string": PRIVATE_KEY}}}
    active = [{"active_state": {"listener": add_type("listener.v3.Listener", listener)}} for listener in listeners]
    tables = [{"route_config": add_type("route.v3.RouteConfiguration", table)} for table in route_tables]
    sections = [
        build_section("Bootstrap", bootstrap=bootstrap),
        build_section(
            "Clusters", dynamic_active_clusters=[{"cluster": add_type("cluster.v3.Cluster", item)} for item in clusters]
        ),
        build_section(
            "Ecds", ecds_filters=[{"ecds_filter": add_type("core.v3.TypedExtensionConfig", item)} for item in filters]
        ),
        build_section("Listeners", dynamic_listeners=active),
        build_section("Routes", dynamic_route_configs=tables),
        build_section("Secrets", dynamic_active_secrets=[{"secret": secret}]),
    ]
    return {"configs": sections}


def _build_tls_socket(**fields):
    context = {"tls_certificate_sds_secret_configs": [{"name": "default", "sds_config": _ADS}]}
    tls = build_typed_config("transport_sockets.tls.v3.DownstreamTlsContext", common_tls_context=context, **fields)
    return {"name": "envoy.transport_sockets.tls", "typed_config": tls}


def _move_routes_to_rds(listener, name, domain="*"):
    manager = get_connection_manager(listener)
    manager["rds"] = {"route_config_name": name, "config_source": _ADS}
    table = manager.pop("route_config") | {"name": name}
    table["virtual_hosts"][0]["domains"] = [domain]
    return table


def build_istio_dump():
    """A sidecar: one inbound listener whose chains match the original port, mutual TLS, and a filter from ECDS."""

    def build_istio_filter(name, type_name):
        return {
            "name": f"istio.{name}",
            "typed_config": {
                "@type": "type.googleapis.com/udpa.type.v1.TypedStruct",
                "type_url": f"type.googleapis.com/{type_name}",
            },
        }

    discovered = {"name": GLOBAL, "config_discovery": {"config_source": _ADS}}
    filters = (
        build_istio_filter("metadata_exchange", "io.istio.http.peer_metadata.Config"),
        discovered,
        build_istio_filter("stats", "stats.PluginConfig"),
    )
    (chain,) = build_listener([build_route("/", _BY_USER)], filters)["filter_chains"]
    chain["filters"].insert(
        0, build_istio_filter("metadata_exchange", "envoy.tcp.metadataexchange.config.MetadataExchange")
    )
    chain["filter_chain_match"] = {
        "destination_port": 9080,
        "transport_protocol": "tls",
        "application_protocols": ["istio-http/1.1"],
    }
    chain["transport_socket"] = _build_tls_socket(require_client_certificate=True)
    passthrough = build_typed_config(
        "filters.network.tcp_proxy.v3.TcpProxy", stat_prefix="tcp", cluster="InboundPassthroughCluster"
    )
    original_destination = build_typed_config("filters.listener.original_dst.v3.OriginalDst")
    inbound = {
        "name": "virtualInbound",
        "address": {"socket_address": {"address": "0.0.0.0", "port_value": 15006}},
        "listener_filters": [
            {"name": "envoy.filters.listener.original_dst", "typed_config": original_destination},
            _TLS_INSPECTOR,
        ],
        "filter_chains": [{"filters": [{"name": "tcp", "typed_config": passthrough}]}, chain],
    }
    outbound = build_listener([build_route()]) | {"name": "0.0.0.0_80", "bind_to_port": False}
    return build_dump([outbound, inbound], [_move_routes_to_rds(outbound, "80")], [build_global_filter("edge")])


def build_contour_dump():
    """One chain for each TLS virtual host, with a script that rejects a host which differs from the server name."""
    script = """function envoy_on_request(handle)
      if handle:headers():get(":authority") ~= handle:streamInfo():requestedServerName() then
        handle:respond({[":status"] = "421"}, "misdirected")
      end
    end"""
    filters = (
        build_filter("lua", "lua.v3.Lua", default_source_code={"inline_string": script}),
        build_global_filter("edge"),
    )
    chains, tables = [], []
    for host, limits in {"free.example": (), "api.example": (_BY_USER,)}.items():
        listener = build_listener([build_route("/", *limits)], filters, use_remote_address=True)
        tables.append(_move_routes_to_rds(listener, f"https/{host}", host))
        settings = {"filter_chain_match": {"server_names": [host]}, "transport_socket": _build_tls_socket()}
        chains.append(listener["filter_chains"][0] | settings)
    address = {"socket_address": {"address": "0.0.0.0", "port_value": 8443}}
    return build_dump(
        [{"name": "ingress_https", "address": address, "listener_filters": [_TLS_INSPECTOR], "filter_chains": chains}],
        tables,
    )


def build_gateway_dump():
    """egctl prints camelCase, below the namespace and the pod. The listener has only a default chain."""
    listener = build_listener(
        [build_route(per_filter=build_global_override(rate_limits=[_BY_USER]))], (build_global_filter("edge"),)
    )
    table = _move_routes_to_rds(listener, "default/eg/http", "www.example")
    listener |= {"name": "default/eg/http", "default_filter_chain": listener.pop("filter_chains")[0]}
    return {"envoy-gateway-system": {"envoy-default-eg": to_camel_case(build_dump([listener], [table]))}}

"""One config with a listener for each feature of production configs, and rules for it."""

from support.envoy import build_cluster, build_direct_route, build_listener, build_typed_config
from support.envoy_config import (
    GLOBAL,
    ON,
    build_bucket,
    build_clusters,
    build_generic_key,
    build_global_filter,
    build_global_override,
    build_header_action,
    build_local_filter,
    build_rate_limit,
    build_route,
    build_rule,
)

LIMIT = 4
HALF = {"default_value": {"numerator": 50}}
LUA = f"""
function envoy_on_request(handle)
  local metadata = handle:streamInfo():dynamicMetadata()
  metadata:set("lua", "organization", string.upper(handle:headers():get("x-organization") or ""))
  metadata:set("lua", "limit", {{requests_per_unit = {LIMIT}, unit = "DAY"}})
end"""


def build_filter(name, type_name, **fields):
    return {"name": name, "typed_config": build_typed_config(f"filters.http.{type_name}", **fields)}


def build_metadata_key(namespace, *path):
    return {"metadata_key": {"key": namespace, "path": [{"key": key} for key in path]}}


def build_metadata_action(key, namespace, *path):
    return {"metadata": {"descriptor_key": key, **build_metadata_key(namespace, *path)}}


def build_listeners():
    edge = build_global_filter("edge")
    jwks = {"http_uri": {"uri": "https://idp.invalid/keys", "cluster": "idp", "timeout": "1s"}}
    jwt = build_filter(
        "jwt",
        "jwt_authn.v3.JwtAuthentication",
        providers={"idp": {"issuer": "idp", "audiences": ["api"], "payload_in_metadata": "jwt", "remote_jwks": jwks}},
        rules=[{"match": {"prefix": "/"}, "requires": {"provider_name": "idp"}}],
    )
    grpc_service = {"envoy_grpc": {"cluster_name": "idp"}, "timeout": "30s"}
    authorization = build_filter("authz", "ext_authz.v3.ExtAuthz", grpc_service=grpc_service)
    lua = build_filter("lua", "lua.v3.Lua", default_source_code={"inline_string": LUA})

    def limit_by(*actions, filters=(edge,), match=None, manager=None, **fields):
        route = build_route(per_filter=build_global_override(rate_limits=[build_rate_limit(*actions, **fields)]))
        return build_listener([route | ({"match": match} if match else {})], filters, **manager or {})

    def limit_locally(*routes, filters=(), **fields):
        local = build_local_filter(token_bucket=build_bucket(LIMIT), **ON | fields)
        return build_listener(list(routes) or [build_route()], (*filters, local))

    by_team = build_header_action("x-team", "tokens")
    budget = [
        build_rate_limit(by_team, hits_addend={"number": 0}),
        build_rate_limit(by_team, hits_addend={"format": "%RESP(x-tokens)%"}, apply_on_stream_done=True),
    ]
    stages = [
        build_rate_limit(build_header_action(f"x-{key}", key), stage=stage)
        for stage, key in enumerate(["first", "second"])
    ]
    stages[1]["actions"].insert(0, build_generic_key("stage"))
    listeners = {
        "jwt": limit_by(
            build_metadata_action("sub", "envoy.filters.http.jwt_authn", "jwt", "sub"), filters=(jwt, edge)
        ),
        "authz": limit_by(
            build_metadata_action("tenant", "envoy.filters.http.ext_authz", "tenant"), filters=(authorization, edge)
        ),
        "lua": limit_by(build_metadata_action("organization", "lua", "organization"), filters=(lua, edge)),
        "override": limit_by(
            build_header_action("x-app", "app"),
            filters=(lua, edge),
            limit={"dynamic_metadata": build_metadata_key("lua", "limit")},
        ),
        "cost": limit_by(build_header_action("x-user", "cost"), hits_addend={"format": "%REQ(x-cost)%"}),
        "budget": build_listener([build_route(per_filter=build_global_override(rate_limits=budget))], (edge,)),
        "stages": build_listener(
            [build_route("/", *stages)], (edge, build_global_filter("other", stage=1) | {"name": f"{GLOBAL}.second"})
        ),
        "sampled": limit_by(build_generic_key("sampled"), filters=(build_global_filter("edge", filter_enabled=HALF),)),
        "hops": limit_by({"remote_address": {}}, manager={"use_remote_address": True, "xff_num_trusted_hops": 2}),
        "peer": limit_by(build_generic_key("peer"), {"remote_address": {}}, manager={"use_remote_address": True}),
        "grpc": limit_by(build_generic_key("grpc"), match={"prefix": "/shop.Cart/", "grpc": {}}),
        "paths": limit_by(
            build_header_action(":path", "path"), manager={"normalize_path": True, "merge_slashes": True}
        ),
        "daily": limit_by(build_header_action("x-user", "daily")),
        "connection": limit_locally(local_rate_limit_per_downstream_connection=True),
        "inherited": limit_locally(build_route("/a"), build_direct_route("/b")),
        "half": limit_locally(filter_enabled=HALF),
        "late": limit_locally(
            build_route("/", build_rate_limit(build_header_action("x-user", "early"))), filters=(edge,)
        ),
    }
    return [listener | {"name": name} for name, listener in listeners.items()]


def build_config():
    clusters = [*build_clusters("http://api.invalid:80", 8081), build_cluster("idp", 443)]
    return {"static_resources": {"listeners": build_listeners(), "clusters": clusters}}


def build_rules():
    by_key = [build_rule(key, "", LIMIT) for key in ("sub", "tenant", "organization", "first", "remote_address")]
    by_value = [build_rule("generic_key", value, LIMIT) for value in ("sampled", "grpc")]
    peer = {"key": "generic_key", "value": "peer", "descriptors": [build_rule("remote_address", "", LIMIT)]}
    others = [build_rule("cost", "", 200), build_rule("tokens", "", 1000), build_rule("daily", "", 10_000)]
    others += [build_rule("path", "/api/items", LIMIT), build_rule("early", "", 2)]
    second = {"key": "generic_key", "value": "stage", "descriptors": [build_rule("second", "", LIMIT)]}
    return [
        {"domain": "edge", "descriptors": [*by_key, *by_value, peer, *others]},
        {"domain": "other", "descriptors": [second]},
    ]

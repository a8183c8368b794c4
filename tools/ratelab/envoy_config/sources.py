"""Finds an Envoy config in a file, and reduces a bootstrap or a config dump to one static bootstrap."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ratelab import yaml_document
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message, build_message, to_snake_case
from ratelab.envoy_config.secrets import inline_source_files, mask_secrets
from ratelab.errors import InputError
from ratelab.formatting import format_list
from ratelab.rules.manifests import extract_files, extract_rule_files, iterate_resources, parse_embedded

MAX_BYTES = 256 * 2**20
DUMP_HINT = "Give a static config, or what a running Envoy's admin address serves at /config_dump."
_ENVOY_KEYS = ("static_resources", "staticResources", "http_filters", "httpFilters", "virtual_hosts", "configPatches")
_KEPT_KEYS = ("node", "layered_runtime", "static_resources", "default_regex_engine", "inline_headers")
_UNUSED_KEYS = {"warming_state", "draining_state", "error_state", "dynamic_warming_clusters"}
# A field that only one type of resource has.
_RESOURCE_FIELDS = {
    "filter_chains": "listener",
    "default_filter_chain": "listener",
    "virtual_hosts": "route_config",
    "http_filters": "manager",
}
_DUMP_COMMANDS = {
    "networking.istio.io": "istioctl proxy-config all POD -n NAMESPACE -o json > dump.json",
    "gateway.envoyproxy.io": "egctl config envoy-proxy all POD -n NAMESPACE -o json > dump.json",
    "projectcontour.io": (
        "kubectl port-forward -n projectcontour ENVOY_POD 9001 & curl localhost:9001/config_dump > dump.json"
    ),
}


def read_config_documents(path: Path) -> list[Any]:
    """YAML nodes, or plain values for large JSON, whose parser is fifty times faster but reports no lines."""
    content = yaml_document.read_bytes(path, MAX_BYTES)
    if len(content) > yaml_document.MAX_BYTES and content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        try:
            return [json.loads(content)]
        except (ValueError, RecursionError) as error:
            raise InputError(path, f"is not valid JSON: {error}", "Make the dump again.") from None
    return yaml_document.parse_documents(content, str(path), max_bytes=MAX_BYTES)


def load_envoy_config(path: Path) -> EnvoyConfig:
    if (config := find_envoy_config(read_config_documents(path), path)) is None:
        raise InputError(path, "is not an Envoy config", DUMP_HINT)
    return config


def find_envoy_config(documents: list[Any], path: Path) -> EnvoyConfig | None:
    """The Envoy config in a file's documents, or in a ConfigMap among them."""
    for content in extract_files(documents):
        if any(key in content for key in _ENVOY_KEYS):
            return find_envoy_config(parse_embedded(content), path)
    for resource in iterate_resources(documents) if not extract_rule_files(documents) else ():
        if command := _DUMP_COMMANDS.get(str(resource.get("apiVersion")).partition("/")[0]):
            cause = f"{resource.get('kind')} is a resource of a control plane, which generates the Envoy config"
            raise InputError(resource.where, cause, f"Give a config dump instead: {command}")
    index = _ResourceIndex(documents, str(path))
    if not index.resources.keys() & {"bootstrap", "listener", "route_config", "manager"}:
        return None
    if "listener" not in index.resources:
        raise InputError(path, "there is no listener in this file", DUMP_HINT)
    config = index.build_config()
    for message in filter(None, [config.bootstrap, config.original]):
        mask_secrets(message)
    inline_source_files(config.bootstrap, path.parent)
    return config


class _ResourceIndex:
    """Resources stay unconverted until they are known to matter: a mesh has thousands."""

    def __init__(self, documents: list[Any], location: str) -> None:
        self.resources: dict[str, list[Any]] = {}
        self._root, self._location, self._changes = documents[0] if documents else None, location, list[str]()
        self._add_resources(documents, "", 0)

    def build_config(self) -> EnvoyConfig:
        source: Any = next(iter(self.resources.get("bootstrap", [])), {})
        is_static = source is self._root
        kept = {
            key: value for key, value in source.items() if to_snake_case(key) in set(_KEPT_KEYS) - {"static_resources"}
        }
        bootstrap = build_message(kept, getattr(source, "where", self._location))
        if removed := [name for name in map(to_snake_case, source) if name not in (*_KEPT_KEYS, "@type")]:
            self._changes.append(f"Removed from the bootstrap: {', '.join(removed)}.")
        node = bootstrap.get_message("node")
        bootstrap["node"] = Message({key: node[key] for key in ("id", "cluster", "locality") if key in node})
        listeners = self._select_listeners()
        text = json.dumps(listeners)
        strings = set(text.split('"'))
        clusters = [
            build_message(cluster, self._location)
            for name, cluster in self._index_by_name("cluster").items()
            if name in strings or '"cluster_header"' in text
        ]
        bootstrap["static_resources"] = Message({"listeners": listeners, "clusters": clusters})
        return EnvoyConfig(bootstrap, self._changes, build_message(source) if is_static else None)

    def _add_resources(self, value: Any, field: str, depth: int) -> None:
        if depth > yaml_document.MAX_DEPTH or field in _UNUSED_KEYS:
            return
        if isinstance(value, list):
            for item in value:
                self._add_resources(item, field, depth + 1)
        if not isinstance(value, dict):
            return
        fields = {to_snake_case(key): child for key, child in value.items()}
        kind = next((_RESOURCE_FIELDS[key] for key in fields if key in _RESOURCE_FIELDS), None)
        if "name" in fields and field in ("cluster", "clusters", "ecds_filter"):
            kind = field.removesuffix("s")
        if kind:
            self.resources.setdefault(kind, []).append(value)
            return
        if "static_resources" in fields or field == "bootstrap":
            self.resources.setdefault("bootstrap", []).append(value)
        for key, child in fields.items():
            self._add_resources(child, key, depth + 1)

    def _index_by_name(self, kind: str) -> dict[str, Any]:
        """A dump has each static resource twice. Of several pods, the first counts."""
        resources: dict[str, Any] = {}
        for resource in self.resources.get(kind, []):
            content = {key: value for key, value in resource.items() if key != "@type"}
            resources.setdefault(str(resource.get("name") or json.dumps(content, sort_keys=True)), resource)
        return resources

    def _select_listeners(self) -> list[Message]:
        """Those that can have a rate limit filter, with their routes and filters made static."""
        tables, filters = self._index_by_name("route_config"), self._index_by_name("ecds_filter")
        markers = [
            "ratelimit",
            "rate_limit",
            *(name for name, item in filters.items() if "ratelimit" in json.dumps(item)),
        ]
        sources = [
            source
            for source in self._index_by_name("listener").values()
            if "udp_listener_config" not in map(to_snake_case, source)
        ]
        selected = [source for source in sources if any(map(json.dumps(source).__contains__, markers))] or sources
        if others := [
            str(source.get("name", "unnamed")) for source in sources if not any(source is kept for kept in selected)
        ]:
            self._changes.append(f"Removed listeners without a rate limit filter: {format_list(others)}.")
        listeners = [build_message(source, self._location) for source in selected]
        for number, listener in enumerate(listeners, 1):
            listener.pop("@type", None)
            listener.setdefault("name", f"listener-{number}")
            for manager in [message for message in listener.iterate_messages() if "http_filters" in message]:
                self._changes += self._inline_dynamic_resources(manager, tables, filters)
        return listeners

    def _inline_dynamic_resources(
        self, manager: Message, tables: dict[str, Any], filters: dict[str, Any]
    ) -> Iterator[str]:
        if "rds" in manager or "scoped_routes" in manager:
            name = str(manager.get_message("rds").get("route_config_name", "of scoped_routes"))
            if name not in tables:
                raise InputError(manager.where, f"the route table {name} is not in this file", DUMP_HINT)
            del manager["rds"]
            manager["route_config"] = build_message(tables[name], self._location)
            manager["route_config"].pop("@type", None)
            yield f"The route table {name} is static, instead of coming from RDS."
        for item in manager.get_messages("http_filters"):
            if "config_discovery" in item:
                config = build_message(filters.get(name := str(item.get("name")), {}), self._location)
                default = item.get_message("config_discovery", "default_config")
                if typed_config := config.get_message("typed_config") or default:
                    item["typed_config"] = typed_config
                    del item["config_discovery"]
                    yield f"The filter {name} is static, instead of coming from ECDS."

"""A static Envoy bootstrap, seen as entry points, rate limit filters and routes."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ratelab.envoy_config.message import Message
from ratelab.envoy_config.routes import ConfigRoute, LimitFilter, find_limit_filter
from ratelab.errors import InputError
from ratelab.yaml_document import suggest_alternative

DEFAULT_TIMEOUT = 0.02
NO_TIMEOUT = 60
_DENOMINATORS = {"HUNDRED": 100, "TEN_THOUSAND": 10_000, "MILLION": 1_000_000, "0": 100, "1": 10_000, "2": 1_000_000}
_FILTER_LISTS = ("listener_filters", "filters", "http_filters", "upstream_http_filters")


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """A filter chain that serves HTTP."""

    name: str
    listener: Message
    chain: Message
    manager: Message
    destination: str
    """An address and port that select the chain."""

    @cached_property
    def limit_filters(self) -> list[LimitFilter]:
        """The global and local rate limit filters, in order."""
        items = [item for item in self.manager.get_messages("http_filters") if find_limit_filter(item)]
        return [LimitFilter(index, item, find_limit_filter(item)) for index, item in enumerate(items)]

    @cached_property
    def routes(self) -> list[ConfigRoute]:
        table = self.manager.get_message("route_config")
        return [
            ConfigRoute(route, host, table, self.limit_filters)
            for host in table.get_messages("virtual_hosts")
            for route in host.get_messages("routes")
        ]

    @property
    def server_names(self) -> list[str]:
        return list(map(str, self.chain.get_message("filter_chain_match").get_list("server_names")))

    @property
    def has_tls(self) -> bool:
        return any(self.chain.get_message("transport_socket").find_by_type("TlsContext"))

    def find_filters(self, type_suffix: str) -> list[Message]:
        """The configs of the HTTP filters of one type."""
        return [
            config for item in self.manager.get_messages("http_filters") for config in item.find_by_type(type_suffix)
        ]


class EnvoyConfig:
    def __init__(self, bootstrap: Message, changes: Iterable[str] = (), original: Message | None = None) -> None:
        self.bootstrap, self.changes = bootstrap, list(changes)
        self.original = original
        """The whole file, if it is a bootstrap. A dump was already accepted by Envoy."""
        self.listeners = bootstrap.get_message("static_resources").get_messages("listeners")
        self.clusters = {
            str(cluster.get("name")): cluster
            for cluster in bootstrap.get_message("static_resources").get_messages("clusters")
        }

    @property
    def where(self) -> str:
        return self.bootstrap.where

    @classmethod
    def parse_json(cls, text: str, location: str) -> Self:
        """The inverse of `json_text`."""
        return cls(json.loads(text, object_hook=lambda fields: Message(fields, location)))

    @cached_property
    def json_text(self) -> str:
        return json.dumps(self.bootstrap, separators=(",", ":"))

    @cached_property
    def messages(self) -> list[Message]:
        return list(self.bootstrap.iterate_messages())

    def copy_deeply(self) -> Self:
        return type(self)(self.bootstrap.copy_deeply(), self.changes, self.original)

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        """The first is the default: one with a rate limit filter."""
        entry_points = []
        for listener in self.listeners:
            chains = listener.get_messages("filter_chains") + listener.get_messages("default_filter_chain")
            managers = [(chain, manager) for chain in chains if (manager := _find_manager(chain))]
            for number, (chain, manager) in enumerate(managers, 1):
                suffix = f"/{number}" if len(managers) > 1 else ""
                entry_points.append(
                    EntryPoint(
                        f"{listener['name']}{suffix}", listener, chain, manager, _choose_destination(listener, chain)
                    )
                )
        return sorted(entry_points, key=lambda entry_point: not entry_point.limit_filters)

    @cached_property
    def routes(self) -> list[ConfigRoute]:
        return [route for entry_point in self.entry_points for route in entry_point.routes]

    @property
    def global_filters(self) -> list[LimitFilter]:
        return [item for entry_point in self.entry_points for item in entry_point.limit_filters if not item.is_local]

    @cached_property
    def runtime(self) -> dict[str, Any]:
        """The values of the static runtime layers, by dotted key."""
        layers = self.bootstrap.get_message("layered_runtime").get_messages("layers")
        return {key: value for layer in layers for key, value in _flatten_keys(layer.get_message("static_layer"))}

    def get_fraction(self, config: Message, key: str, default: float, default_runtime_key: str = "") -> float:
        """A RuntimeFractionalPercent, from 0 to 1."""
        setting = config.get_message(key)
        fraction = self.runtime.get(setting.get("runtime_key", "") if key in config else default_runtime_key)
        if fraction is None and key not in config:
            return default
        if not isinstance(fraction, Message):
            fraction = setting.get_message("default_value") if fraction is None else Message({"numerator": fraction})
        if (name := str(fraction.get("denominator", "HUNDRED")).upper()) not in _DENOMINATORS:
            raise InputError(fraction.where, f"the denominator is {name}; expected HUNDRED, TEN_THOUSAND or MILLION")
        return min(fraction.get_int("numerator") / _DENOMINATORS[name], 1)

    def get_fractions(self, config: Message, is_local: bool) -> tuple[float, float]:
        """The shares of requests for which a filter's config is enabled, and enforced."""
        keys = {"filter_enabled": "ratelimit.http_filter_enabled", "filter_enforced": "ratelimit.http_filter_enforcing"}
        enabled, enforced = (
            self.get_fraction(config, key, 0) if is_local else self.get_fraction(config, key, 1, runtime_key)
            for key, runtime_key in keys.items()
        )
        return enabled, enforced

    def get_deny_fraction(self, config: Message) -> float:
        return self.get_fraction(config, "failure_mode_deny_percent", config.get_bool("failure_mode_deny"))

    @cached_property
    def lab_settings(self) -> dict[str, Any]:
        """The first global filter's failure settings, as keys of a scenario's `lab`."""
        if not self.global_filters:
            return {}
        config = self.global_filters[0].config
        return {
            "timeout": config.get_seconds("timeout", DEFAULT_TIMEOUT) or NO_TIMEOUT,
            "on_failure": "closed" if self.get_deny_fraction(config) >= 0.5 else "open",
            "status_on_error": config.get_status("status_on_error", 500),
        }

    @property
    def target_settings(self) -> dict[str, Any]:
        """How the default entry point responds, as keys of a scenario's `target`."""
        entry_point = self.entry_points[0]
        config = next((item.config for item in self.global_filters), Message())
        buckets = (local for route in entry_point.routes for _, local in route.local_configs)
        return {
            "suppress_envoy_headers": any(
                router.get_bool("suppress_envoy_headers") for router in entry_point.find_filters(".v3.Router")
            ),
            "rate_limited_status": config.get_status("rate_limited_status", 429),
            "local_rate_limited_status": next(buckets, Message()).get_status("status", 429),
            "disable_x_envoy_ratelimited_header": config.get_bool("disable_x_envoy_ratelimited_header"),
            "enable_x_ratelimit_headers": config.get("enable_x_ratelimit_headers") in ("DRAFT_VERSION_03", 1),
        }

    def list_filters(self) -> list[Message]:
        """The listener, network and HTTP filters."""
        owners = [message for listener in self.listeners for message in _list_filter_owners(listener)]
        return [item for owner in owners for field in _FILTER_LISTS for item in owner.get_messages(field)]

    def drop_filters(self, names: Sequence[str], location: str = "drop_filters") -> Self:
        """A copy without these filters and their per-route configs."""
        existing = [str(item.get("name")) for item in self.list_filters()]
        for name in (name for name in names if name not in existing):
            raise InputError(location, f"the config has no filter named {name}", suggest_alternative(name, existing))
        config = self.copy_deeply()
        for message in config.bootstrap.iterate_messages():
            for field in message.keys() & _FILTER_LISTS:
                message[field] = [item for item in message.get_messages(field) if item.get("name") not in names]
            for name in names if "typed_per_filter_config" in message else ():
                message.get_message("typed_per_filter_config").pop(name, None)
        config.changes += (f"Removed the filter {name}." for name in dict.fromkeys(names))
        config.original = None  # It may name an extension that this Envoy lacks.
        return config


def _find_manager(chain: Message) -> Message | None:
    configs = (item.get_message("typed_config") or item.get_message("config") for item in chain.get_messages("filters"))
    return next((config for config in configs if "http_filters" in config), None)


def _choose_destination(listener: Message, chain: Message) -> str:
    chain_match, socket = chain.get_message("filter_chain_match"), listener.get_message("address", "socket_address")
    address = next((str(cidr.get("address_prefix")) for cidr in chain_match.get_messages("prefix_ranges")), "127.0.0.1")
    port = chain_match.get_int("destination_port") or socket.get_int("port_value") or 80
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _list_filter_owners(listener: Message) -> list[Message]:
    chains = listener.get_messages("filter_chains") + listener.get_messages("default_filter_chain")
    return [listener, *chains, *filter(None, map(_find_manager, chains))]


def _flatten_keys(values: Message, prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Message) and "numerator" not in value:
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

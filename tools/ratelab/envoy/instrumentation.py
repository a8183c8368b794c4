"""Changes a rewired config so that it reports what it does with a request, and rejects nothing for a limit.

Each global filter calls a recording service. Each local config gets an empty bucket that is not enforced, so it marks
the requests that it applies to, and a mirror of it sends their descriptors to the recording service too.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from ratelab.envoy.observation import build_access_log
from ratelab.envoy.trace import Bucket, CapturedRequest, Descriptor, LocalLimit
from ratelab.envoy_config.buckets import DEFAULT_MAX_DYNAMIC_DESCRIPTORS, LocalEntries, read_local_entries
from ratelab.envoy_config.config import EntryPoint, EnvoyConfig
from ratelab.envoy_config.message import Message, build_extension, build_message, build_typed_config
from ratelab.envoy_config.routes import FILTER_CONFIG_TYPE, GLOBAL_TYPE, Action, ConfigRoute, LimitFilter
from ratelab.load.request import REQUEST_ID_HEADER

RECORDER_CLUSTER = "ratelab-recorder"
FILTER_HEADER, STATUS_HEADER = "x-ratelab-filter", "x-ratelab-status"
ACCESS_LOG = "access.log"
_ALWAYS, _NEVER = ({"default_value": {"numerator": percent}} for percent in (100, 0))
_DISABLED = {"@type": FILTER_CONFIG_TYPE, "disabled": True}
_ONE_TOKEN = {"token_bucket": {"max_tokens": 1, "fill_interval": "1s"}}
# Each request costs more than the bucket holds. Envoy 1.36 rejects a bucket of 0 tokens.
_ALWAYS_EMPTY = _ONE_TOKEN | {
    "descriptors": [{"entries": [{"key": "generic_key", "value": "any"}], **_ONE_TOKEN}],
    "rate_limits": [{"actions": [{"generic_key": {"descriptor_value": "any"}}], "hits_addend": {"number": 2}}],
}
_SERVED_DETAILS = ("via_upstream", "direct_response")


class _LocalConfig(NamedTuple):
    default_limit: int
    descriptor_limits: dict[LocalEntries, int]
    mirror_domain: str
    always_consumes_default: bool


class _RouteSummary(NamedTuple):
    label: str
    where: str
    has_limits: bool
    required_inputs: list[tuple[Action, str]]
    """Each action that needs a header or a query parameter, with its name."""
    keys_without_headers: list[list[str]]


class Instrumentation:
    """Modifies `config`."""

    def __init__(self, config: EnvoyConfig) -> None:
        self._config = config
        self.local_limits: list[LocalLimit] = []
        self.local_sources: list[tuple[list[int], LocalEntries]] = []
        """For each of `local_limits`: the indexes of the routes that have it, and its descriptor's entries."""
        self._local_configs: list[_LocalConfig] = []
        self._summaries = list(map(_summarize_route, config.routes))
        self._routes_by_local_config = defaultdict[int, list[int]](list)
        self._filters: list[tuple[int, float, float] | None] = []
        """By the number in FILTER_HEADER: a global filter's position and fractions. None for a mirror."""
        for index, route in enumerate(config.routes):
            route.route["name"] = str(index)
            for _, local_config in route.local_configs:
                self._routes_by_local_config[id(local_config)].append(index)
        for entry_point in config.entry_points:
            self._instrument_entry_point(entry_point)

    def interpret_request(
        self, log_fields: list[str], calls: list[tuple[int, list[Descriptor]]], input_names: set[str]
    ) -> CapturedRequest:
        """From a request's line of the access log without the id, and its calls with the number of their filter."""
        route_name, status, details, *markers = log_fields
        descriptors, mirrored = list[Descriptor](), list[Descriptor]()
        route = self._summaries[int(route_name)] if route_name.isdecimal() else None
        for number, items in calls:
            if (settings := self._filters[number]) is None:
                mirrored += items
                continue
            for item in items:
                has_headers = not route or [key for key, _ in item.entries] not in route.keys_without_headers
                descriptors.append(Descriptor(*item[:4], *settings, item.is_deferred, has_headers))
        buckets = [
            bucket for marker in markers if marker.isdecimal() for bucket in self._find_buckets(int(marker), mirrored)
        ]
        rejection = "" if details.startswith(_SERVED_DETAILS) else f"{status} {details.partition('{')[0]}"
        if route is None:
            return CapturedRequest(None, tuple(descriptors), tuple(buckets), rejection=rejection)
        keys = {key for descriptor in descriptors for key, _ in descriptor.entries}
        missing = [
            action.missing_cause
            for action, name in route.required_inputs
            if action.key not in keys and name not in input_names and not rejection
        ]
        if route.has_limits and not (descriptors or missing):
            missing.append(f"Envoy responds with {rejection}" if rejection else "an action found no value")
        return CapturedRequest(route.label, tuple(descriptors), tuple(buckets), tuple(missing), rejection, route.where)

    def _find_buckets(self, index: int, mirrored: list[Descriptor]) -> list[Bucket]:
        config, buckets = self._local_configs[index], []
        for descriptor in (descriptor for descriptor in mirrored if descriptor.domain == config.mirror_domain):
            matching = [
                entries
                for entries in config.descriptor_limits
                if len(entries) == len(descriptor.entries)
                and all(
                    own in ((key, value), (key, ""))
                    for own, (key, value) in zip(entries, descriptor.entries, strict=True)
                )
            ]
            if matching:  # Exact values take precedence over a wildcard.
                entries = max(matching, key=lambda entries: all(value for _, value in entries))
                buckets.append(Bucket(config.descriptor_limits[entries], descriptor.entries, descriptor.cost))
        return [*buckets, Bucket(config.default_limit)] if config.always_consumes_default or not buckets else buckets

    def _instrument_entry_point(self, entry_point: EntryPoint) -> None:
        items = entry_point.manager.get_messages("http_filters")
        fields = [f"%REQ({REQUEST_ID_HEADER})%", "%ROUTE_NAME%", "%RESPONSE_CODE%", "%RESPONSE_CODE_DETAILS%"]
        for item in entry_point.limit_filters:
            if item.is_local:
                index = next(index for index, other in enumerate(items) if other is item.item)
                items[index:index] = self._instrument_local_filter(entry_point, item)
                fields.append(f"%REQ({_get_marker(item)})%")
                continue
            fractions = self._config.get_fractions(item.config, is_local=False)
            settings = self._build_recording_settings((item.position, *fractions))
            item.config.update(build_message(settings | {"filter_enabled": _ALWAYS if fractions[0] else _NEVER}))
        for fault in entry_point.manager.find_by_type(".fault.v3.HTTPFault"):  # It aborts requests at random.
            fault.pop("abort", None)
            fault.pop("delay", None)
        entry_point.manager.update(http_filters=items, access_log=[build_access_log(" ".join(fields), ACCESS_LOG)])

    def _build_recording_settings(self, global_filter: tuple[int, float, float] | None) -> dict[str, Any]:
        metadata = {
            REQUEST_ID_HEADER: f"%REQ({REQUEST_ID_HEADER})%",
            FILTER_HEADER: str(len(self._filters)),
            STATUS_HEADER: "%RESPONSE_CODE%",  # Known only for a call after the response.
        }
        self._filters.append(global_filter)
        service = {
            "envoy_grpc": {"cluster_name": RECORDER_CLUSTER},
            "initial_metadata": [{"key": key, "value": value} for key, value in metadata.items()],
        }
        return {"timeout": "60s", "failure_mode_deny": True, "rate_limit_service": {"grpc_service": service}}

    def _instrument_local_filter(self, entry_point: EntryPoint, item: LimitFilter) -> list[Message]:
        """Returns its mirrors: one for each stage, because a route's config may have its own."""
        table = entry_point.manager.get_message("route_config")
        # The filter's own config comes first, so that the table's replaces it in a mirror.
        scopes = [(table, f"listener {entry_point.name}", config) for config in (item.config, item.get_override(table))]
        scopes += [
            (host, f"virtual host {host.get('name')}", item.get_override(host))
            for host in table.get_messages("virtual_hosts")
        ]
        scopes += [(route.route, route.label, item.get_override(route.route)) for route in entry_point.routes]
        stages = sorted({config.get_int("stage") for _, _, config in scopes if config.get("descriptors")})
        for scope, label, config in (scope for scope in scopes if scope[2]):
            options = {key: config[key] for key in ("rate_limits", "vh_rate_limits") if key in config}
            for stage in stages:
                _set_override(scope, _get_mirror(item, stage), build_typed_config(f"{GLOBAL_TYPE}PerRoute", **options))
            self._instrument_local_config(config, label, item)
        for route in entry_point.routes if stages else ():
            _forward_direct_route(route)
        return [
            build_extension(
                name := _get_mirror(item, stage),
                GLOBAL_TYPE,
                domain=name,
                stage=stage,
                **self._build_recording_settings(None),
            )
            for stage in stages
        ]

    def _instrument_local_config(self, config: Message, label: str, item: LimitFilter) -> None:
        enabled, enforced = self._config.get_fractions(config, is_local=True)

        def add_limit(parent: Message, name: str) -> int:
            bucket = parent.get_message("token_bucket")
            sizes = (
                bucket.get_int("max_tokens"),
                bucket.get_int("tokens_per_fill", 1),
                bucket.get_seconds("fill_interval"),
            )
            is_per_connection = config.get_bool("local_rate_limit_per_downstream_connection")
            max_buckets = config.get_int("max_dynamic_descriptors", DEFAULT_MAX_DYNAMIC_DESCRIPTORS)
            self.local_limits.append(
                LocalLimit(name, parent.where, *sizes, item.position, enabled, enforced, is_per_connection, max_buckets)
            )
            self.local_sources.append((self._routes_by_local_config[id(config)], read_local_entries(parent)))
            return len(self.local_limits) - 1

        if "token_bucket" not in config or not (enabled and enforced):
            config["filter_enabled"] = _NEVER
            return
        limits = {}
        for descriptor in config.get_messages("descriptors"):
            entries = read_local_entries(descriptor)
            limits[entries] = add_limit(
                descriptor, " ".join([label, *(f"{key}={value}".rstrip("=") for key, value in entries)])
            )
        always = config.get_bool("always_consume_default_token_bucket", True)
        marker = {
            "header": {"key": _get_marker(item), "value": str(len(self._local_configs))},
            "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
        }
        self._local_configs.append(
            _LocalConfig(add_limit(config, label), limits, _get_mirror(item, config.get_int("stage")), always)
        )
        config.update(
            _ALWAYS_EMPTY,
            filter_enabled=_ALWAYS,
            filter_enforced=_NEVER,
            request_headers_to_add_when_not_enforced=[marker],
        )


def _summarize_route(route: ConfigRoute) -> _RouteSummary:
    limits = route.global_limits
    inputs = [
        (action, action.request_input[1])
        for limit in limits
        for action in limit.actions
        if action.request_input and not action.is_optional
    ]
    without_headers = [limit for limit in limits if limit.message.get("x_ratelimit_option") in ("OFF", 1)]
    keys = [[action.key for action in shape] for limit in without_headers for shape in limit.shapes]
    return _RouteSummary(route.label, route.route.where, bool(limits), inputs, keys)


def _forward_direct_route(route: ConfigRoute) -> None:
    """Envoy calls no global filter for a direct response, so a mirror needs a cluster, and the real ones must not."""
    if route.route.pop("direct_response", None) or route.route.pop("redirect", None):
        route.route["route"] = Message({"cluster": RECORDER_CLUSTER})
        for item in (item for item in route.filters if not item.is_local):
            _set_override(route.route, item.name, Message(_DISABLED))


def _set_override(scope: Message, filter_name: str, override: Message) -> None:
    scope.setdefault("typed_per_filter_config", Message())[filter_name] = override


def _get_marker(item: LimitFilter) -> str:
    return f"x-ratelab-bucket-{item.position}"


def _get_mirror(item: LimitFilter, stage: int) -> str:
    return f"mirror-{item.position}-{stage}"

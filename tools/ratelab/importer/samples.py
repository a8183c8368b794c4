"""Builds a request that should match a route and produce given descriptor values. The capture shows whether it does."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from ratelab.envoy.addresses import assign_client_address
from ratelab.envoy_config.config import EntryPoint, EnvoyConfig
from ratelab.envoy_config.message import Message
from ratelab.envoy_config.routes import Action, ConfigRoute, RateLimit, Shape
from ratelab.envoy_config.unsupported import read_lua_source
from ratelab.importer.examples import generate_example, generate_matching_value
from ratelab.scenario.envoy_key import complete_class
from ratelab.scenario.traffic import STUB_KEYS, TrafficClass

EXAMPLE_OVERRIDE = {"requests_per_unit": 7, "unit": "HOUR"}
_LUA_HEADER = re.compile(r"""[:.]get\(\s*["']([\w-]+)["']""")
_FORMATTER = re.compile(r"%(REQ|REQUEST_HEADER|RESP|RESPONSE_HEADER|DYNAMIC_METADATA)\(([^)?]+)")
_EXPRESSION_HEADER = re.compile(r"""request\.headers\[["']([\w-]+)""")


class RequestSpec(NamedTuple):
    entry_point: EntryPoint
    route: ConfigRoute
    limit: RateLimit | None = None
    shape: Shape = ()
    patterns: Sequence[str] = ()
    """For each action of `shape`: a value that may contain `*`, or "" for any value."""


class Fillers(NamedTuple):
    """The values that nothing in the config or the rules prescribes."""

    descriptor: str = "ratelab"
    route: str = "ratelab"
    address: str | None = None
    sub_path: str = ""
    cost: int = 1


def build_sample(config: EnvoyConfig, spec: RequestSpec, fillers: Fillers, is_lab: bool = True) -> TrafficClass | None:
    """None if HTTP cannot carry one of the values. Without `is_lab`, it relies on no stub."""
    builder = _RequestBuilder(spec.entry_point, fillers)
    builder.satisfy_route(spec.route)
    for action, pattern in zip(spec.shape, spec.patterns, strict=True):
        builder.satisfy_action(action, pattern)
    if spec.limit:
        builder.set_metadata(spec.limit.message.get_message("limit", "dynamic_metadata"), EXAMPLE_OVERRIDE)
    for limit in spec.route.global_limits:
        builder.set_formatter_input(str(limit.message.get_message("hits_addend").get("format")), fillers.cost)
    settings = builder.build_settings(spec.route)
    if spec.entry_point is not config.entry_points[0]:
        settings["listener"] = spec.entry_point.name
    try:
        traffic_class = TrafficClass.model_validate(
            {key: value for key, value in settings.items() if is_lab or key not in STUB_KEYS}
        )
        traffic_class = (
            assign_client_address(spec.entry_point, traffic_class, builder.address)
            if builder.address
            else traffic_class
        )
    except ValueError:
        return None
    return complete_class(config, traffic_class, config.where) if traffic_class.jwt else traffic_class


class _RequestBuilder:
    def __init__(self, entry_point: EntryPoint, fillers: Fillers) -> None:
        self._entry_point, self._fillers = entry_point, fillers
        self.address: str | None = None
        self._headers, self._query = {":method": "GET"}, dict[str, str]()
        self._claims, self._auth_metadata, self._response_headers = dict[str, Any](), dict[str, Any](), dict[str, str]()
        authentications = entry_point.find_filters(".JwtAuthentication")
        self._providers = [
            provider for config in authentications for provider in config.get_message("providers").values()
        ]

    def satisfy_route(self, route: ConfigRoute) -> None:
        path, filler = route.path_text, self._fillers.route
        if "safe_regex" in route.match:
            path = generate_example(path, filler)
        elif "path_match_policy" in route.match:
            path = re.sub(r"\{[^}]*\}|\*+", "ratelab", path)
        elif self._fillers.sub_path and "path" not in route.match:
            path = f"{path.rstrip('/')}/{self._fillers.sub_path}"
        self._headers[":path"] = path if path.startswith("/") else f"/{path}"
        if route.hosts:
            self._set_header("host", route.hosts[0].replace("*", "ratelab"))
        if "grpc" in route.match:
            self._headers |= {":method": "POST", "content-type": "application/grpc"}
        self._satisfy_matchers(route.match, filler)

    def satisfy_action(self, action: Action, pattern: str) -> None:
        value, settings = pattern.replace("*", self._fillers.descriptor), action.settings
        kind, name = action.request_input or ("", "")
        if kind == "header" and (
            value or self._headers.get(_normalize_name(name), self._fillers.route) == self._fillers.route
        ):
            self._set_header(name, value or self._fillers.descriptor)
        elif kind == "query parameter":
            self._query[name] = value or self._fillers.descriptor
        elif action.kind.endswith("remote_address") and value:
            self.address = pattern.partition("/")[0].replace("*", "1")
        elif (matcher := settings.get_message("address_matcher")) and not matcher.get_bool("invert_match"):
            self.address = next((str(cidr.get("address_prefix")) for cidr in matcher.get_messages("ranges")), None)
        elif action.kind.endswith("_value_match") and settings.get_bool("expect_match", True):
            self._satisfy_matchers(settings, self._fillers.route)
        value = value or self._fillers.descriptor
        self.set_metadata(settings, value)
        self.set_formatter_input(str(settings.get("descriptor_value")), value)
        extension = settings.get_message("typed_config")
        for name in filter(
            None, [extension.get("header_name"), *_EXPRESSION_HEADER.findall(str(extension.get("text")))]
        ):
            self._set_header(name, value)

    def set_formatter_input(self, text: str, value: object) -> None:
        for command, argument in _FORMATTER.findall(text):
            if command.startswith("REQ"):
                self._set_header(argument, str(value))
            elif command.startswith("RESP"):
                self._response_headers[argument] = str(value)
            else:
                self._set_metadata_path(*argument.split(":"), value=value)

    def set_metadata(self, settings: Message, value: object) -> None:
        """If `settings` has a `metadata_key`."""
        if key := settings.get_message("metadata_key"):
            self._set_metadata_path(
                str(key.get("key")), *(str(item.get("key")) for item in key.get_messages("path")), value=value
            )

    def build_settings(self, route: ConfigRoute) -> dict[str, Any]:
        limits = route.global_limits + [
            limit for _, config in route.local_configs for limit in route.get_local_limits(config)
        ]
        if any("remote_address" in action.kind for limit in limits for action in limit.actions):
            self.address = self.address or self._fillers.address
        headers = {"host" if name == ":authority" else name: value for name, value in self._headers.items()}
        path, method = headers.pop(":path"), headers.pop(":method")
        if query := "&".join(f"{quote(name)}={quote(value, '/{}')}" for name, value in self._query.items()):
            path += ("&" if "?" in path else "?") + query
        return {
            "method": method,
            "path": path,
            "headers": headers,
            "jwt": {"claims": self._claims} if self._providers else None,
            "auth": {"metadata": self._auth_metadata} if self._auth_metadata else None,
            "response": {"headers": self._response_headers} if self._response_headers else None,
        }

    def _set_metadata_path(self, namespace: str, *path: str, value: object) -> None:
        """By whichever filter may write it."""
        if namespace.endswith("jwt_authn"):
            _set_nested(self._claims, path[1:], value)
        elif namespace.endswith("ext_authz"):
            _set_nested(self._auth_metadata, path, value)
        elif path and not isinstance(value, dict) and not self._set_mapped_header(path[0], str(value)):
            scripts = map(read_lua_source, self._entry_point.find_filters(".lua.v3.Lua"))
            names = [name.lower() for script in scripts for name in _LUA_HEADER.findall(script)]
            for name in [name for name in names if path[-1].lower().replace("_", "-") in name] or names:
                self._headers.setdefault(name, str(value))
                if isinstance(value, int):  # A cost may come from the response.
                    self._response_headers[name] = str(value)

    def _set_mapped_header(self, key: str, value: str) -> bool:
        """Returns whether a header_to_metadata filter sets `key`."""
        for config in self._entry_point.find_filters(".header_to_metadata.v3.Config"):
            for field, headers in {"request_rules": self._headers, "response_rules": self._response_headers}.items():
                for rule in config.get_messages(field):
                    if rule.get_message("on_header_present").get("key") == key:
                        headers[str(rule.get("header", "cookie")).lower()] = (
                            f"{rule['cookie']}={value}" if "cookie" in rule else value
                        )
                        return True
        return False

    def _set_header(self, name: str, value: str) -> None:
        """Through the token, if `jwt_authn` copies a claim to that header."""
        mappings = (item for provider in self._providers for item in provider.get_messages("claim_to_headers"))
        if mapping := next((item for item in mappings if str(item.get("header_name")).lower() == name.lower()), None):
            _set_nested(self._claims, str(mapping.get("claim_name")).split("."), value)
        else:
            self._headers[_normalize_name(name)] = value

    def _satisfy_matchers(self, parent: Message, filler: str) -> None:
        for matcher in parent.get_messages("headers"):
            if matcher.get_bool("present_match", True) and not matcher.get_bool("invert_match"):
                self._set_header(str(matcher.get("name")), generate_matching_value(matcher, filler))
            elif matcher.get_bool("invert_match") and matcher.keys() - {"name", "invert_match", "present_match"}:
                self._headers.setdefault(_normalize_name(str(matcher.get("name"))), filler)
        for matcher in parent.get_messages("query_parameters"):
            if matcher.get_bool("present_match", True):
                self._query[str(matcher.get("name"))] = generate_matching_value(matcher, filler)


def _normalize_name(header_name: str) -> str:
    return ":authority" if header_name.lower() == "host" else header_name.lower()


def _set_nested(root: dict[str, Any], path: Sequence[str], value: object) -> None:
    for key in path[:-1]:
        root = root.setdefault(key, {})
    root.update(dict.fromkeys(path[-1:], value))

"""The `routes` section: a shorthand, with Envoy's keys, for the config of the lab's own listener."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from ratelab.envoy_config.buckets import DEFAULT_MAX_DYNAMIC_DESCRIPTORS
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message, build_extension, build_message, build_typed_config
from ratelab.envoy_config.routes import (
    CLOSED_FILTER,
    FILTER_CONFIG_TYPE,
    GLOBAL_FILTER,
    GLOBAL_TYPE,
    LOCAL_FILTER,
    LOCAL_TYPE,
)
from ratelab.scenario.stack import LabSettings
from ratelab.scenario.units import Duration, Section
from ratelab.yaml_document import Map, Text

LOCAL_STAT_PREFIX = "local_rl"
Locator = Callable[..., str]
"""Maps keys to the file and line of that setting."""
_PATH_KEYS = ("prefix", "path", "path_separated_prefix", "safe_regex")
_TEXT_KEY = re.compile(r"(exact|prefix|suffix|contains|regex)(_match)?|.*(name|_key|_value|_option)|key|format")


def _parse_envoy_message(node: Any) -> Message:
    if not isinstance(node, dict):
        raise ValueError("should be a mapping of keys to values. Check the indentation, and the space after each colon")
    return build_message(_preserve_text(node))


def _preserve_text(node: Any, key: str = "") -> Any:
    """Unlike in a config, a number or `true` needs no quotes to be text, and an action needs no `{}`."""
    if isinstance(node, Text):
        is_text = _TEXT_KEY.fullmatch(key) and not node.null
        return str(node) if is_text else {} if node.null and key.endswith(("remote_address", "_cluster")) else node
    if isinstance(node, Map):
        mapping = Map({name: _preserve_text(value, name) for name, value in node.items()})
        mapping.where = node.where
        return mapping
    return [_preserve_text(item) for item in node] if isinstance(node, list) else node


EnvoyMessage = Annotated[
    Message, PlainValidator(_parse_envoy_message), PlainSerializer(dict), WithJsonSchema({"type": "object"})
]


class TokenBucket(Section):
    max_tokens: Annotated[int, Field(ge=0, lt=2**32)]
    tokens_per_fill: Annotated[int, Field(ge=1, lt=2**32)] = 1
    fill_interval: Annotated[Duration, Field(ge=0.05)]


class LocalEntry(Section):
    key: str
    value: str = ""
    """If omitted, each value has its own bucket."""


class LocalDescriptor(Section):
    entries: Annotated[list[LocalEntry], Field(min_length=1)]
    token_bucket: TokenBucket


class Route(Section):
    prefix: str | None = None
    """A path prefix."""
    path: str | None = None
    """An exact path."""
    path_separated_prefix: str | None = None
    """A path and its sub-paths."""
    safe_regex: EnvoyMessage | None = None
    """`{regex: ...}` for the whole path, without the query."""
    case_sensitive: bool = True
    """Whether the path comparison is case-sensitive."""
    headers: list[EnvoyMessage] = []
    """Envoy's header matchers."""
    query_parameters: list[EnvoyMessage] = []
    """Envoy's query parameter matchers."""
    hosts: list[str] = []
    """A virtual host's `domains`, such as `*.example.com`. The default is any host."""
    domain: str | None = None
    """The domain of this route's descriptors. The default is the first in `rules`."""
    rate_limits: list[EnvoyMessage] = []
    """Global limits, as in Envoy. Each item has `actions` that produce one descriptor, and may have `hits_addend`."""
    on_failure: Literal["closed"] | None = None
    """This route fails closed, whatever `lab.on_failure` is."""
    token_bucket: TokenBucket | None = None
    """A local limit: `max_tokens`, `tokens_per_fill` and `fill_interval` of one bucket in each proxy."""
    local_rate_limits: list[EnvoyMessage] = []
    """Each item produces one descriptor for `descriptors`."""
    descriptors: list[LocalDescriptor] = []
    """More local buckets, each with `entries` and `token_bucket`. An entry without `value` has one for each value."""
    max_dynamic_descriptors: Annotated[int, Field(ge=1)] = DEFAULT_MAX_DYNAMIC_DESCRIPTORS
    """The number of per-value buckets that Envoy keeps. An evicted client returns with a full bucket."""
    always_consume_default_token_bucket: bool = True
    """Whether a request that matches `descriptors` also consumes `token_bucket`."""

    @model_validator(mode="after")
    def _validate_route(self) -> Self:
        paths = [value for key in _PATH_KEYS if (value := getattr(self, key)) is not None]
        if len(paths) != 1 or not (self.safe_regex or paths[0].startswith("/")):
            raise ValueError(
                "a route needs a prefix, path or path_separated_prefix that starts with /, or a safe_regex"
            )
        if (self.descriptors or self.local_rate_limits) and not (
            self.descriptors and self.local_rate_limits and self.token_bucket
        ):
            raise ValueError("per-client buckets need token_bucket, local_rate_limits and descriptors together")
        return self

    def dump_envoy_route(self) -> dict[str, Any]:
        """For the lab's template. The analysis of a lab run needs the limit headers."""
        route = self.build_envoy_route(lambda *_: "").copy_deeply()
        for message in route.iterate_messages():
            message.pop("x_ratelimit_option", None)
        return {key: value for key, value in route.items() if key != "metadata"}

    def build_envoy_route(self, locate: Locator) -> Message:
        """The limits go under `typed_per_filter_config`, because `hits_addend` works only there."""
        route_match = {
            key: value for key in (*_PATH_KEYS, "headers", "query_parameters") if (value := getattr(self, key))
        }
        if not self.case_sensitive:
            route_match["case_sensitive"] = False
        if self.hosts and "*" not in self.hosts:  # The lab has one virtual host.
            regex = "(?i)" + "|".join(re.escape(host).replace(r"\*", ".+") for host in self.hosts)
            host = {"name": ":authority", "string_match": {"safe_regex": {"regex": regex}}}
            route_match["headers"] = [*self.headers, host]
        filters = {LOCAL_FILTER: self._build_local_config(locate)} if self.token_bucket else {}
        if self.rate_limits:
            domain = {"domain": self.domain} if self.domain else {}
            filters[GLOBAL_FILTER] = build_typed_config(
                f"{GLOBAL_TYPE}PerRoute", rate_limits=self.rate_limits, **domain
            )
            filters[GLOBAL_FILTER].where = locate("domain")
            if self.on_failure:
                filters[CLOSED_FILTER] = filters[GLOBAL_FILTER]
                filters[GLOBAL_FILTER] = Message({"@type": FILTER_CONFIG_TYPE, "disabled": True})
        route = {"match": route_match, "route": {"cluster": "echo"}, "typed_per_filter_config": filters}
        return build_message(route | {"metadata": {"filter_metadata": {"ratelab": {"hosts": self.hosts}}}}, locate())

    def _build_local_config(self, locate: Locator) -> Message:
        keys = {"token_bucket", "descriptors", "max_dynamic_descriptors", "always_consume_default_token_bucket"}
        settings, always = self.model_dump(mode="json", include=keys), {"default_value": {"numerator": 100}}
        settings["descriptors"] = [
            build_message(descriptor, locate("descriptors", index))
            for index, descriptor in enumerate(settings["descriptors"])
        ]
        config = build_typed_config(
            LOCAL_TYPE,
            **settings,
            stat_prefix=LOCAL_STAT_PREFIX,
            filter_enabled=always,
            filter_enforced=always,
            rate_limits=self.local_rate_limits,
            # Without it, only the body identifies a local rejection, and a response to HEAD has none.
            response_headers_to_add=[{"header": {"key": "x-local-rate-limit", "value": "true"}}],
        )
        config.where = locate("token_bucket")
        return config


def expand_routes(routes: Sequence[Route], domain: str, lab: LabSettings, locate: Locator) -> EnvoyConfig:
    """The config that `routes` stands for: the listener of templates/envoy.yaml.j2, without its wiring."""
    global_filter = build_extension(
        GLOBAL_FILTER,
        GLOBAL_TYPE,
        domain=domain,
        timeout=f"{lab.timeout:.9f}s",
        failure_mode_deny=lab.on_failure == "closed",
        status_on_error={"code": lab.status_on_error},
        rate_limit_service={"grpc_service": {"envoy_grpc": {"cluster_name": "ratelimit"}}},
    )
    closed_filter = Message(global_filter.copy_deeply() | {"name": CLOSED_FILTER, "disabled": True})
    closed_filter["typed_config"]["failure_mode_deny"] = True
    envoy_routes = [route.build_envoy_route(partial(locate, index)) for index, route in enumerate(routes)]
    manager = build_extension(
        "http",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="ingress",
        http_filters=[
            build_extension(LOCAL_FILTER, LOCAL_TYPE, stat_prefix=LOCAL_STAT_PREFIX),
            global_filter,
            *([closed_filter] if any(route.on_failure for route in routes) else []),
            build_extension("router", "filters.http.router.v3.Router"),
        ],
        route_config={"virtual_hosts": [{"name": "lab", "domains": ["*"], "routes": envoy_routes}]},
    )
    bootstrap = {
        "layered_runtime": {
            "layers": [{"name": "static", "static_layer": {"re2.max_program_size.error_level": 100_000}}]
        },
        "static_resources": {"listeners": [{"name": "ingress", "filter_chains": [{"filters": [manager]}]}]},
    }
    return EnvoyConfig(build_message(bootstrap, locate()))

"""The rate limit settings that a config declares for a route. They give lints and candidate requests; only a capture
shows what Envoy does with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from ratelab.envoy_config.message import Message

GLOBAL_FILTER = "envoy.filters.http.ratelimit"
CLOSED_FILTER = f"{GLOBAL_FILTER}.closed"
"""Envoy has no failure mode for each route, so a route that fails closed uses a second filter."""
FILTER_CONFIG_TYPE = "type.googleapis.com/envoy.config.route.v3.FilterConfig"
LOCAL_FILTER = "envoy.filters.http.local_ratelimit"
GLOBAL_TYPE = "filters.http.ratelimit.v3.RateLimit"
LOCAL_TYPE = "filters.http.local_ratelimit.v3.LocalRateLimit"
MAX_OPTIONAL_ACTIONS = 8
_DEFAULT_KEYS = {"header_value_match": "header_match", "query_parameter_value_match": "query_match"}


class Action(NamedTuple):
    """One of a rate limit's `actions`."""

    kind: str
    settings: Message

    @property
    def key(self) -> str:
        settings = self.settings.get_message("typed_config") or self.settings
        return str(
            settings.get("descriptor_key") or self.settings.get("name") or _DEFAULT_KEYS.get(self.kind, self.kind)
        )

    @property
    def constant(self) -> str | None:
        """The entry's value, unless it depends on the request."""
        value = str(self.settings.get("descriptor_value", "%"))
        return None if "%" in value else value

    @property
    def is_optional(self) -> bool:
        return self.settings.get_bool("skip_if_absent")

    @property
    def request_input(self) -> tuple[str, str] | None:
        """`header` or `query parameter`, and its name."""
        if name := str(self.settings.get("header_name", "")).lower():
            return "header", name
        name = str(self.settings.get("query_parameter_name", ""))
        return ("query parameter", name) if name else None

    @property
    def missing_cause(self) -> str:
        """If it finds no `request_input`."""
        kind, name = self.request_input or ("value", "such")
        return f"the request has no {name} {kind}"


Shape = tuple[Action, ...]
"""The actions that produced a descriptor's entries."""


@dataclass(frozen=True, eq=False)
class RateLimit:
    """An item of `rate_limits`."""

    domain: str
    message: Message
    is_embedded: bool = False
    """Whether it is in a filter's config. Elsewhere, Envoy ignores its `hits_addend`."""

    @cached_property
    def actions(self) -> list[Action]:
        return [Action(kind, item.get_message(kind)) for item in self.message.get_messages("actions") for kind in item]

    @cached_property
    def shapes(self) -> list[Shape]:
        """The longest is first. Each optional action doubles their number."""
        optional = [action for action in self.actions if action.is_optional][:MAX_OPTIONAL_ACTIONS]
        choices = [[(action,), ()] if action in optional else [(action,)] for action in self.actions]
        return [shape for parts in product(*choices) if (shape := sum(parts, ()))]


class LimitFilter(NamedTuple):
    position: int
    """Among the rate limit filters of its chain."""
    item: Message
    config: Message

    @property
    def name(self) -> str:
        return str(self.item.get("name"))

    @property
    def is_local(self) -> bool:
        return self.config.type_name.endswith(LOCAL_TYPE)

    def get_override(self, scope: Message) -> Message:
        """This filter's `typed_per_filter_config` in a route, a virtual host or a route table."""
        override = scope.get_message("typed_per_filter_config", self.name)
        return override.get_message("config") if override.type_name.endswith(".FilterConfig") else override


def find_limit_filter(item: Message) -> Message:
    """The config of an item of `http_filters` that is a rate limit filter, or wraps one. Otherwise it is empty."""
    return next(item.find_by_type(GLOBAL_TYPE, LOCAL_TYPE), Message())


@dataclass(frozen=True, eq=False)
class ConfigRoute:
    route: Message
    host: Message
    table: Message
    filters: list[LimitFilter]

    @cached_property
    def match(self) -> Message:
        return self.route.get_message("match")

    @cached_property
    def action(self) -> Message:
        """Empty for a direct response or a redirect."""
        return self.route.get_message("route")

    @cached_property
    def hosts(self) -> list[str]:
        """Empty if any host matches."""
        shorthand = self.route.get_message("metadata", "filter_metadata", "ratelab")
        domains = list(map(str, shorthand.get_list("hosts") or self.host.get_list("domains")))
        return [] if "*" in domains else domains

    @cached_property
    def path_text(self) -> str:
        template = self.match.get_message("path_match_policy", "typed_config")
        texts = (self.match.get(key) for key in ("prefix", "path", "path_separated_prefix"))
        return str(
            next(
                filter(None, texts),
                self.match.get_message("safe_regex").get("regex") or template.get("path_template", "/"),
            )
        )

    @property
    def label(self) -> str:
        return "".join(self.hosts[:1]) + self.path_text

    def get_override(self, limit_filter: LimitFilter) -> Message:
        """The most specific one. The others are not merged into it."""
        scopes = self.route, self.host, self.table
        return next(filter(None, map(limit_filter.get_override, scopes)), Message())

    def is_enabled(self, limit_filter: LimitFilter) -> bool:
        for scope in (self.route, self.host, self.table):
            if override := scope.get_message("typed_per_filter_config", limit_filter.name):
                return not override.get_bool("disabled")
        return not limit_filter.item.get_bool("disabled")

    @cached_property
    def global_limits(self) -> list[RateLimit]:
        """Those that take precedence."""
        limits = []
        for item in (item for item in self.filters if not item.is_local and self.is_enabled(item) and self.action):
            override = self.get_override(item)
            domain = str(override.get("domain") or item.config.get("domain"))
            embedded = override.get_messages("rate_limits") or item.config.get_messages("rate_limits")
            messages = embedded or self._select_limits(item.config.get_int("stage"), override)
            limits += [RateLimit(domain, message, bool(embedded)) for message in messages]
        return limits

    @cached_property
    def local_configs(self) -> list[tuple[LimitFilter, Message]]:
        """Those with a bucket. Routes that inherit one config share its buckets."""
        filters = (item for item in self.filters if item.is_local and self.is_enabled(item))
        configs = ((item, self.get_override(item) or item.config) for item in filters)
        return [(item, config) for item, config in configs if "token_bucket" in config]

    def get_local_limits(self, config: Message) -> list[RateLimit]:
        """The items that produce descriptors for one of `local_configs`."""
        embedded = config.get_messages("rate_limits")
        messages = embedded or self._select_limits(config.get_int("stage"), config)
        return [RateLimit("", message, bool(embedded)) for message in messages]

    def iterate_declared_limits(self) -> Iterator[RateLimit]:
        """Also the global limits that have no effect here, for which there are lints."""
        for item in (item for item in self.filters if not item.is_local):
            override = self.get_override(item)
            for parent in (override, item.config, self.action, self.host):
                domain = str(override.get("domain") or item.config.get("domain"))
                yield from (RateLimit(domain, message) for message in parent.get_messages("rate_limits"))

    def get_host_mode(self, options: Message) -> str:
        mode = str(options.get("vh_rate_limits", "OVERRIDE")).upper()
        mode = {"0": "OVERRIDE", "1": "INCLUDE", "2": "IGNORE"}.get(mode, mode)
        return "INCLUDE" if self.action.get_bool("include_vh_rate_limits") else mode

    def _select_limits(self, stage: int, options: Message) -> list[Message]:
        limits, mode = self.action.get_messages("rate_limits"), self.get_host_mode(options)
        if mode == "INCLUDE" or (mode == "OVERRIDE" and not limits):
            limits += self.host.get_messages("rate_limits")
        return [limit for limit in limits if limit.get_int("stage") == stage] if self.action else []

"""Recognizes listeners and filters that a lab cannot run, and names the cause."""

import base64
import re
import shlex

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message
from ratelab.envoy_config.routes import GLOBAL_FILTER
from ratelab.envoy_config.sources import DUMP_HINT
from ratelab.errors import InputError

MAX_LIMIT_FILTERS = 15
_NETWORK_LIMIT_TYPES = tuple(
    f"filters.{name}"
    for name in (
        "network.ratelimit.v3.RateLimit",
        "network.local_ratelimit.v3.LocalRateLimit",
        "listener.local_ratelimit.v3.LocalRateLimit",
    )
)
_EXTERNAL_TYPE = re.compile(
    r"\.(\w*dynamic_forward_proxy|tap|file_system_\w+|file_server|golang|dynamic_modules|aws_\w+|oauth2|gcp_authn"
    r"|ext_proc|rate_limit_quota|credential_injector|basic_auth|on_demand|geoip\w*|alternate_protocols_cache"
    r"|reverse_tunnel)\."
)
_EXTERNAL_FIELDS = {
    "filename": "reads a file",
    "proto_descriptor": "reads a file",
    "environment_variable": "reads the environment",
    "socket_address": "names an address",
    "pipe": "names an address",
    "http_uri": "names an address",
    "config_discovery": "comes from xDS, and the dump lacks it",
    "config_source": "needs xDS",
    "sds_config": "needs SDS",
}
_EXTERNAL_LUA = re.compile(r"\b(io\.(open|popen|output)|os\.(execute|remove|rename|tmpname)|require\W+(ffi|socket))\b")


def reject_unsupported_listeners(config: EnvoyConfig) -> None:
    for item in config.list_filters():
        if (name := item.get("name")) in ("envoy.rate_limit", GLOBAL_FILTER) and "config" in item:
            cause = f"{name} with config is the form of the v2 API, which Envoy has removed"
            fix = f"Name it {GLOBAL_FILTER}, and move the settings under typed_config, with the v3 RateLimit @type."
            raise InputError(item.where, cause, fix)
        if item.get_message("typed_config").type_name.endswith(_NETWORK_LIMIT_TYPES):
            raise build_filter_error(item, "the network (TCP) rate limit filter is unsupported")
    if not config.entry_points:
        raise InputError(config.where, "there is no listener with http_filters in this file", DUMP_HINT)
    for entry_point in config.entry_points:
        if (count := len(entry_point.limit_filters)) > MAX_LIMIT_FILTERS:
            raise InputError(
                entry_point.manager.where, f"{count} rate limit filters; expected at most {MAX_LIMIT_FILTERS}"
            )


def reject_external_references(config: EnvoyConfig) -> None:
    """After the wiring is rewritten, nothing may be left that reaches outside the lab."""
    filters = [item for item in config.list_filters() if "http_filters" not in item.get_message("typed_config")]
    for item in filters:
        overrides = (
            scope.get_message("typed_per_filter_config", str(item.get("name")))
            for route in config.routes
            for scope in (route.route, route.host, route.table)
            if item.get("name") in scope.get("typed_per_filter_config", ())
        )
        for root in (item, *{id(override): override for override in overrides}.values()):
            if reference := _find_reference(root):
                raise build_filter_error(item, f"it {reference[1]}", reference[0])
    for listener in config.listeners:
        if reference := _find_reference(listener):
            raise InputError(reference[0], f"this setting cannot run in the lab: it {reference[1]}", "Remove it.")


def build_filter_error(item: Message, reason: str, location: str = "") -> InputError:
    name = str(item.get("name"))
    fix = f"To test the rest, add --drop-filter {shlex.quote(name)}, or list it under drop_filters in a scenario."
    return InputError(location or item.where, f"the filter {name} cannot run in the lab: {reason}", fix)


def _find_reference(root: Message) -> tuple[str, str] | None:
    """The location, and what the setting does."""
    for message in root.iterate_messages():
        if _EXTERNAL_TYPE.search(str(message.get("@type", ""))):
            return message.where, "needs a service, a secret or a file outside the lab"
        for field in message.keys() & _EXTERNAL_FIELDS:
            suffix = f", {message[field]}" if isinstance(message[field], str) else ""
            return message.locate_field(field), _EXTERNAL_FIELDS[field] + suffix
        if ".lua." in message.type_name and (call := _EXTERNAL_LUA.search(read_lua_source(message))):
            return message.where, f"calls {call[0]}"
    return None


def read_lua_source(config: Message) -> str:
    """All scripts of a Lua filter's config."""
    return "\n".join(
        base64.b64decode(str(message[field])).decode(errors="replace")
        if field == "inline_bytes"
        else str(message[field])
        for message in config.iterate_messages()
        for field in message.keys() & {"inline_code", "inline_string", "inline_bytes"}
    )

"""Adds what the analysis needs to a user's config: an access log, and the limit headers."""

from ratelab.envoy_config.config import EntryPoint, EnvoyConfig
from ratelab.envoy_config.message import Message, build_extension
from ratelab.envoy_config.routes import LOCAL_TYPE, LimitFilter
from ratelab.formatting import format_list
from ratelab.load.request import REQUEST_ID_HEADER

_REACHED_HEADER = "x-ratelab-reached"
_RESET_HEADER = "x-ratelimit-reset"
_NEEDED_HEADERS = ("x-ratelimit-", "x-envoy-upstream-service-time")
_ACCESS_LOG_FILTER = {"header_filter": {"header": {"name": REQUEST_ID_HEADER, "present_match": True}}}


def add_observation(config: EnvoyConfig) -> None:
    for message in config.bootstrap.iterate_messages():
        message.pop("x_ratelimit_option", None)
        if removed := message.get_list("response_headers_to_remove"):
            message["response_headers_to_remove"] = [
                name for name in removed if not str(name).lower().startswith(_NEEDED_HEADERS)
            ]
    for item in config.global_filters:
        item.config["enable_x_ratelimit_headers"] = "DRAFT_VERSION_03"
    marked_names = []
    for entry_point in config.entry_points:
        local_configs = list(entry_point.manager.find_by_type(LOCAL_TYPE))
        fields = [f"%REQ({REQUEST_ID_HEADER})%", "%RESPONSE_FLAGS%", "%RESPONSE_CODE_DETAILS%", "0", "1"]
        if any(local.get_bool("local_rate_limit_per_downstream_connection") for local in local_configs):
            fields[3] = "1%CONNECTION_ID%"  # The prefix keeps the first connection from being 0.
        if not is_standard_chain(config, entry_point):
            fields[4] = "".join(f"%RESP({_get_marker(item)}):1%" for item in entry_point.limit_filters)
            fields[4] += f"@%REQ({_REACHED_HEADER})%"
            _add_markers(entry_point, local_configs)
            marked_names.append(entry_point.name)
        entry_point.manager["access_log"] = [build_access_log(" ".join(fields))]
    config.changes.append("Added: an access log, and the x-ratelimit headers.")
    if marked_names:
        config.changes.append(f"Added to {format_list(marked_names)}: a marker before each rate limit filter.")


def is_standard_chain(config: EnvoyConfig, entry_point: EntryPoint) -> bool:
    """Whether the outcome alone shows which filters ran: at most a local and then a global one, for all requests."""
    filters = entry_point.limit_filters
    shares = [config.get_fractions(item.config, is_local=False)[0] for item in filters if not item.is_local]
    shares += (config.get_fractions(local, is_local=True)[0] for local in entry_point.manager.find_by_type(LOCAL_TYPE))
    is_ordered = len(filters) < 2 or [item.is_local for item in filters] == [True, False]
    return is_ordered and all(share in (0, 1) for share in shares)


def build_access_log(line_format: str, path: str | None = None) -> Message:
    """Of the requests that have an id. Without a `path`, it goes to standard output."""
    log_format = {"text_format_source": {"inline_string": f"{line_format}\n"}}
    logger = (
        build_extension("file", "access_loggers.file.v3.FileAccessLog", log_format=log_format, path=path)
        if path
        else build_extension("stdout", "access_loggers.stream.v3.StdoutAccessLog", log_format=log_format)
    )
    return Message(logger | {"filter": _ACCESS_LOG_FILTER})


def _get_marker(item: LimitFilter) -> str:
    return f"x-ratelab-decided-{item.position}"


def _add_markers(entry_point: EntryPoint, local_configs: list[Message]) -> None:
    """A marker precedes each filter. It records that the request got there, and that the response has its headers."""
    for local in local_configs:
        local["enable_x_ratelimit_headers"] = "DRAFT_VERSION_03"
    items = entry_point.manager.get_messages("http_filters")
    for item in entry_point.limit_filters:
        mutations = [
            {"append": {"header": {"key": _get_marker(item), "value": f"%RESP({_RESET_HEADER})%"}}},
            {"remove": _RESET_HEADER},
        ]
        if not any(other.position >= item.position and not other.is_local for other in entry_point.limit_filters):
            mutations += [
                {"remove": "x-ratelimit-limit"},
                {"remove": "x-ratelimit-remaining"},
            ]  # They would come first.
        position = {"key": _REACHED_HEADER, "value": str(item.position)}
        request_mutations = [{"append": {"header": position, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}}]
        marker = build_extension(
            _get_marker(item),
            "filters.http.header_mutation.v3.HeaderMutation",
            mutations={"request_mutations": request_mutations, "response_mutations": mutations},
        )
        items.insert(next(index for index, other in enumerate(items) if other is item.item), marker)
    entry_point.manager["http_filters"] = items

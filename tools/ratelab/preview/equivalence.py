"""Groups logged requests that no matcher of an Envoy config can tell apart. The capture then verifies each group."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import count

import polars as pl

from ratelab.envoy.request_inputs import list_names_in_code
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message
from ratelab.logs.fields import ADDRESS, AUTHORITY, METHOD, PATH, normalize_name

_START, _END = "\x02", "\x03"
_SUBSTRINGS = {
    "exact": [f"{_START}{{}}{_END}"],
    "prefix": [f"{_START}{{}}"],
    "suffix": [f"{{}}{_END}"],
    "contains": ["{}"],
    "path": [f"{_START}{{}}{_END}"],
    "path_separated_prefix": [f"{_START}{{}}{_END}", f"{_START}{{}}/"],
}
"""What each kind of matcher searches for in a value between _START and _END."""
_ROUTE = "route path"
"""The path without its query."""
# Envoy may normalize or reject such a path before it matches a route.
_UNUSUAL_PATH = r"//|/\.|[^!-~]|[\\;#]|%(?i:2[d-f]|3[0-9]|[46][1-9a-f]|[57][0-9acef])"


class RequestGrouping:
    def __init__(self, config: EnvoyConfig, fields: Collection[str]) -> None:
        self._matchers = defaultdict[str, list[Message]](list)
        names = {METHOD, AUTHORITY, *map(normalize_name, list_names_in_code(config))}
        parameters = set()
        for message in config.bootstrap.iterate_messages():
            for name, matcher in _iterate_matchers(message):
                self._matchers[name].append(matcher)
                names |= {name} if "range_match" in matcher else set()
            names |= {ADDRESS} if "masked_remote_address" in message else set()
            parameters |= {f"?{message['query_parameter_name']}"} if "query_parameter_name" in message else set()
        self.exact_inputs = names
        """The inputs of which each value is a group of its own."""
        self.inputs = {field: pl.col(field) for field in fields}
        """The fields, and each query parameter that the config reads."""
        if PATH in fields:
            for name in sorted(parameters | {name for name in self._matchers if name.startswith("?")}):
                self.inputs[name] = pl.col(PATH).str.extract(f"[?&]{pl.escape_regex(name[1:])}(?:=([^&]*)|&|$)")

    def build_key(self) -> pl.Expr:
        features = [feature for name, value in self.inputs.items() for feature in self._list_features(name, value)]
        if PATH in self.inputs:
            route = pl.col(PATH).str.splitn("?", 2).struct.field("field_0")
            features += [pl.when(route.str.contains(_UNUSUAL_PATH)).then(route), *self._list_features(_ROUTE, route)]
            features.append(pl.col(PATH).str.contains("[^!-~]|#"))
        return pl.struct(map(pl.Expr.alias, features, map(str, count()))).hash()

    def _list_features(self, name: str, value: pl.Expr) -> Iterator[pl.Expr]:
        yield value if name in self.exact_inputs else value.is_null()
        matchers = self._matchers[name]
        substrings = {
            template.format(text)
            for matcher in matchers
            for field, text in matcher.items()
            for template in _SUBSTRINGS.get(field.removesuffix("_match"), ())
        }
        ignores_case = any("ignore_case" in matcher or "case_sensitive" in matcher for matcher in matchers)
        for case in {False, ignores_case} if substrings else ():
            text = pl.lit(_START) + value + pl.lit(_END)
            found = text.str.extract_many(sorted(substrings), ascii_case_insensitive=case, overlapping=True)
            yield found.list.join("\n")
        for regex in {regex for matcher in matchers if (regex := _get_regex(matcher))}:
            yield value.str.contains(regex) if _is_supported(regex) else value


def _iterate_matchers(message: Message) -> Iterator[tuple[str, Message]]:
    """The matchers directly below `message`, each with the input that it tests."""
    for field in ("headers", "query_parameters"):
        for item in message.get_list(field):
            if isinstance(item, Message) and (name := str(item.get("name", ""))):
                input_name = normalize_name(name) if field == "headers" else f"?{name}"
                yield from ((input_name, matcher) for matcher in item.iterate_messages())
    if isinstance(match := message.get("match"), Message):
        conditions = Message(
            {field: value for field, value in match.items() if field not in ("headers", "query_parameters")}
        )
        yield from ((_ROUTE, matcher) for matcher in conditions.iterate_messages())
        if "?" in str(match.get("prefix")):
            yield PATH, match


def _get_regex(matcher: Message) -> str | None:
    if template := matcher.get("path_template"):
        literals = re.split(r"(\*\*|\*)", re.sub(r"\{\w+(?:=([^}]*))?\}", lambda match: match[1] or "*", template))
        return "^" + "".join({"**": ".*", "*": "[^/]+"}.get(part) or pl.escape_regex(part) for part in literals) + "$"
    return f"^(?:{matcher['regex']})$" if "regex" in matcher else None


def _is_supported(regex: str) -> bool:
    return pl.Series([""]).str.contains(regex, strict=False).item() is not None

"""Generates text that one of Envoy's matchers is likely to accept. The capture shows whether it does."""

import re

from ratelab.envoy_config.message import Message

_POSIX_CLASSES = {"digit": "0-9", "upper": "A-Z"}
_TEMPLATES = {"exact": "{0}", "prefix": "{0}{1}", "suffix": "{1}{0}", "contains": "{0}{1}"}


def generate_matching_value(matcher: Message, filler: str) -> str:
    """For a header or query parameter matcher."""
    settings = matcher.get_message("string_match") | {
        key.removesuffix("_match"): value for key, value in matcher.items()
    }
    for match_type, template in _TEMPLATES.items():
        if match_type in settings:
            return template.format(settings[match_type], filler)
    if "safe_regex" in settings:
        return generate_example(str(settings["safe_regex"].get("regex")), filler)
    return str(settings["range"].get("start", 0)) if "range" in settings else filler


def generate_example(regex: str, filler: str) -> str:
    """A string that a simple `regex` matches, with `filler` for each wildcard."""
    text = re.sub(r"^\(\?i\)|(?<![\\\[])[$^]|(?<=\()\?(:|P?<\w+>)", "", regex)
    text = re.sub(r"\[:(\w+):\]", lambda match: _POSIX_CLASSES.get(match[1], "a-z"), text).removesuffix(r"\z")
    text = re.sub(r"(?<!\\)(\.|\[\^[^]]+\])[*+]", "\0", text)
    text = re.sub(r"\\d|(?<!\\)\[(0-9|\\d)[^]]*\]", "1", text)
    text = re.sub(r"\\[wS]|(?<!\\)(\.|\[\^[^]]+\])", "x", text)
    text = re.sub(r"(?<!\\)\[\\?(.)[^]]*\]", lambda match: re.escape(match[1]), text)
    text = re.sub(r"(\\?.)\{(\d{1,3})[,\d]*\}", lambda match: match[1] * int(match[2]), text)
    for _ in range(text.count("(")):
        text = re.sub(r"(?<!\\)\(([^()|]*)[^()]*\)", r"\1", text)
    return re.sub(r"\\(.)|[*+?]|\|.*", r"\1", text).replace("\0", filler)

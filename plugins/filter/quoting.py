"""Filters that keep a user's text literal in configs and units."""

import json
import re
from collections.abc import Callable

import yaml


class _QuotingDumper(yaml.CSafeDumper):
    def represent_str(self, text: str) -> yaml.ScalarNode:
        # Envoy and PyYAML resolve `y`, `n` and `1e3` differently, so only plain words go unquoted.
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]+|/", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)


def quote_yaml(value: object, block: bool = False) -> str:
    """Serialize a value on one line, or in block style."""
    untagged = json.loads(json.dumps(value))
    text = yaml.dump(untagged, Dumper=_QuotingDumper, sort_keys=False, width=2**30, default_flow_style=not block)
    return text.removesuffix("\n").removesuffix("\n...")


def quote_env(value: object) -> str:
    """Quote the value of an environment variable, for both systemd and sh."""
    return '"' + re.sub(r'([\\"$`])', r"\\\1", str(value)) + '"'


def quote_systemd(argv: list[object]) -> str:
    arguments = (str(argument).replace("%", "%%").replace("$", "$$") for argument in argv)
    return " ".join(
        argument if re.fullmatch(r"[\w./:=,+@%-]+", argument) else json.dumps(argument, ensure_ascii=False)
        for argument in arguments
    )


class FilterModule:
    def filters(self) -> dict[str, Callable[..., str]]:
        return {"quote_yaml": quote_yaml, "quote_env": quote_env, "quote_systemd": quote_systemd}

"""Keeps secrets out of a run directory: values from the environment, and literal credentials."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from urllib.parse import quote, unquote

from ratelab.envoy.capture import Capture, capture_traffic
from ratelab.envoy_config.secrets import is_credential_name
from ratelab.errors import InputError
from ratelab.load.request import expand_placeholders
from ratelab.runner.stand_ins import MAX_SHORT_LENGTH, QUERY_PARAMETER, StandInTable
from ratelab.scenario.credentials import list_actions, list_configured_credentials, list_descriptor_values
from ratelab.scenario.loading import build_variants, parse_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import ENV_PLACEHOLDER, Secret, TrafficClass, expand_secrets
from ratelab.yaml_document import Map, Node, Seq, dump_yaml, parse_documents

# The groups are those of QUERY_PARAMETER. A value is a string's content or a number.
_JSON_MEMBER = re.compile(r'("([^"\\]+)"\s*:\s*"?)((?<=")(?:[^"\\]|\\.)*|\d+)')
_MAPS_WITH_USER_KEYS = ("mix", "classes", "reasons", "left_out")


def get_variable_name(name: str, source: str = "header") -> str:
    """The environment variable from which a stored scenario reads a literal credential."""
    return re.sub(r"\W", "_", f"ratelab_{source}_{name}", flags=re.ASCII).upper()


class SecretRedactor:
    """Replaces each secret with the same stand-in everywhere, so the stored scenario yields the scrubbed Redis keys."""

    def __init__(self, scenario: Scenario) -> None:
        scenarios = [scenario, *build_variants(scenario).values()]
        self._stand_ins = StandInTable(scenarios)
        self._variable_numbers: dict[str, dict[str, int]] = defaultdict(dict)
        self._replacements: dict[str, str] = {}
        self._names: set[str] = set()
        self._prefixes: set[str] = set()
        """A short secret is replaced only after `NAME=`, `NAME:` or one of these prefixes."""
        for traffic_class in (value for variant in scenarios for value in variant.traffic.mix.values()):
            self._register_composite_headers(traffic_class)
        mix, *_ = [self._redact_mix(variant) for variant in scenarios]
        for variant in scenarios:
            self._prefixes.update(f"_{key}_" for key, _ in list_descriptor_values(variant))
            self._prefixes.update(f"_{action.key}_" for action in list_actions(variant))
            for name, value in list_configured_credentials(variant):
                self._register_secret(name, value)
        self._pattern = self._compile_pattern()
        self.scenario_text = scenario.replace_mix(mix).dump_resolved()
        if self._pattern:
            document = parse_documents(self.scenario_text, scenario.name, max_bytes=len(self.scenario_text))[0]
            self.scenario_text = dump_yaml(self._scrub_node(document))
            capture, stored = capture_traffic(scenario), parse_scenario(self.scenario_text, scenario.name)
            _verify_matches(scenario, capture, stored, self.scrub_capture(capture))

    def scrub_capture(self, capture: Capture) -> Capture:
        """Each value is scrubbed as it is in a Redis key, where it follows its key."""
        if not self._pattern:
            return capture
        capture = capture.map_values(lambda key, value: self.scrub(f"_{key}_{value}").removeprefix(f"_{key}_"))
        capture.local_limits = [limit._replace(name=self.scrub(limit.name)) for limit in capture.local_limits]
        return capture

    def scrub(self, text: str) -> str:
        """Replace the secrets in a config, a log, a command or a Redis key, in one pass."""
        return self._pattern.sub(self._replace_match, text) if self._pattern else text

    def _replace_match(self, match: re.Match[str]) -> str:
        return (match["context"] or "") + self._replacements[match["long"] or match["short"]]

    def _compile_pattern(self) -> re.Pattern[str] | None:
        if not self._replacements:
            return None
        long = _build_trie_pattern(text for text in self._replacements if len(text) > MAX_SHORT_LENGTH)
        short = _build_trie_pattern(text for text in self._replacements if len(text) <= MAX_SHORT_LENGTH)
        context = rf"""(?i:{_build_trie_pattern(self._names)})["']?[=:]\s*["']?|{_build_trie_pattern(self._prefixes)}"""
        if short == _NEVER:
            context = _NEVER
        return re.compile(rf"(?P<long>{long})|(?P<context>{context})(?!{long})(?P<short>{short})(?![^\W_])")

    def _register_secret(self, name: str, value: str) -> str:
        """Returns the stand-in."""
        if (stand_in := self._stand_ins.assign_stand_in(value)) != value:
            self._names.add(name.lower())
            for encode in _ENCODINGS:
                self._replacements.setdefault(encode(value), encode(stand_in))
            # A filter may put one part into a descriptor: the token after `Bearer`, or one cookie.
            for part in re.findall(rf"(?<=[ =])[^ =;]{{{MAX_SHORT_LENGTH + 1},}}", value):
                self._replacements.setdefault(part, self._stand_ins.assign_stand_in(part))
        return stand_in

    def _register_variable(self, secret: Secret) -> str:
        return self._register_secret(secret.env, secret.read_value())

    def _register_composite_headers(self, traffic_class: TrafficClass) -> None:
        """`Bearer {env: NAME}` must get the same stand-in as an equal literal in another class or in a rule."""
        for header in traffic_class.headers.values():
            if isinstance(header, str) and ENV_PLACEHOLDER.search(header):
                value = expand_secrets(header, Secret.read_value)
                self._stand_ins.by_secret.setdefault(value, expand_secrets(header, self._register_variable))

    def _redact_mix(self, scenario: Scenario) -> dict[str, TrafficClass]:
        mix = {}
        for class_name, original in scenario.traffic.mix.items():
            path = QUERY_PARAMETER.sub(partial(self._redact_parameter, "query"), self._redact_variables(original.path))
            body = _JSON_MEMBER.sub(partial(self._redact_parameter, "json"), self._redact_variables(original.body))
            body = QUERY_PARAMETER.sub(partial(self._redact_parameter, "form"), body)
            headers = {name: self._redact_header(name, value) for name, value in original.headers.items()}
            mix[class_name] = original.model_copy(update={"path": path, "headers": headers, "body": body})
        return mix

    def _redact_variables(self, text: str) -> str:
        self._prefixes.update(filter(None, (literal[-8:] for literal in ENV_PLACEHOLDER.split(text)[:-1:3])))
        return expand_secrets(text, lambda secret: _format_placeholder(secret.env, self._register_variable(secret)))

    def _redact_header(self, name: str, value: str | Secret) -> str | Secret:
        if isinstance(value, Secret):
            return Secret(env=value.env, stand_in=self._register_secret(name, value.read_value().strip(" \t")))
        if (
            is_credential_name(name)
            and _is_literal(value)
            and (stand_in := self._register_secret(name, value)) != value
        ):
            return Secret(env=self._assign_variable(get_variable_name(name), value), stand_in=stand_in)
        return self._redact_variables(value)

    def _redact_parameter(self, source: str, match: re.Match[str]) -> str:
        prefix, name, text = match.groups()
        if not (is_credential_name(unquote(name), is_query=source == "query") and _is_literal(text)):
            return match[0]
        value = text if source == "json" else unquote(text)
        if (stand_in := self._register_secret(name, value)) == value:
            return match[0]
        self._replacements.setdefault(text, quote(stand_in, safe=""))
        return prefix + _format_placeholder(self._assign_variable(get_variable_name(name, source), value), stand_in)

    def _assign_variable(self, variable: str, value: str) -> str:
        """Different values of one header get different variables."""
        numbers = self._variable_numbers[variable]
        number = numbers.setdefault(value, len(numbers) + 1)
        return variable if number == 1 else f"{variable}_{number}"

    def _scrub_node(self, node: Node, key: str = "") -> object:
        if isinstance(node, Map):
            has_user_keys = key.endswith(_MAPS_WITH_USER_KEYS) or key.startswith("variants.")
            path = "variants." if key == "variants" else ""
            return {
                self.scrub(name) if has_user_keys else name: self._scrub_node(child, path + name)
                for name, child in node.items()
            }
        if isinstance(node, Seq):
            return [self._scrub_node(item) for item in node]
        if key in ("env", "stand_in"):
            return node
        scrubbed = self._replacements.get(node) if is_credential_name(key) else None
        scrubbed = scrubbed or self.scrub(node)
        return node if scrubbed == node else scrubbed


_NEVER = "(?!)"
_ENCODINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: quote(os.fsencode(text), safe=""),
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: text.replace("'", "'\"'\"'"),  # shlex.quote
)


def _build_trie_pattern(texts: Iterable[str]) -> str:
    """A regex for the longest of `texts`. Common prefixes are merged, so its speed does not depend on their number."""
    if not (sorted_texts := sorted(texts)):
        return _NEVER
    prefix = os.path.commonprefix(sorted_texts)  # noqa: RUF071  These are not paths.
    suffixes = [text[len(prefix) :] for text in sorted_texts]
    branches = [_build_trie_pattern(group) for first, group in groupby(suffixes, key=lambda text: text[:1]) if first]
    quantifier = "" if suffixes[0] else "?"
    return re.escape(prefix) + (f"(?:{'|'.join(branches)}){quantifier}" if branches else "")


def _format_placeholder(variable: str, stand_in: str) -> str:
    return f"{{env: {variable}, stand_in: {stand_in}}}"


def _is_literal(value: str) -> bool:
    """A value with a client placeholder is generated, so it is no credential."""
    return expand_placeholders(value, 0) == value and not ENV_PLACEHOLDER.search(value)


def _verify_matches(original: Scenario, capture: Capture, stored: Scenario, stored_capture: Capture) -> None:
    """The analysis reads the stored rules and capture, so each class must match the same rules there."""

    def list_rule_indexes(scenario: Scenario, capture: Capture) -> Iterable[list[int | None]]:
        indexes = {rule: index for index, rule in enumerate(scenario.ruleset.rules)}
        for name in capture.classes:
            yield [
                match and indexes.get(match.rule) for match in capture.trace_client(name, 0, scenario.ruleset).matches
            ]

    expected, actual = list_rule_indexes(original, capture), list_rule_indexes(stored, stored_capture)
    for name, expected_indexes, actual_indexes in zip(stored.traffic.mix, expected, actual, strict=True):
        if expected_indexes != actual_indexes:
            cause = "no hash of its secret matches the same rules, so the run could not be analyzed"
            raise InputError(f"traffic.mix.{name}", cause, "Match the secret by one wildcard, or by its key alone.")

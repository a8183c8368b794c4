"""Chooses the stand-in that a run directory stores instead of a secret."""

import hmac
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from ratelab.envoy_config.secrets import is_credential_name
from ratelab.scenario import credentials
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import ENV_PLACEHOLDER

MAX_SHORT_LENGTH = 7
"""A value up to this length could be any word or number, so it is replaced only in a known context."""

QUERY_PARAMETER = re.compile(r"((?:^|[?&])([^?&=\s]+)=)([^&]*)")
"""Groups: the text before the value, the name, the value."""


class StandInTable:
    """A stand-in is a keyed hash that matches the same rules as its secret. The key is never stored."""

    def __init__(self, scenarios: Sequence[Scenario]) -> None:
        self._scenarios, self._hash_key = scenarios, os.urandom(32)
        self._assigned: set[str] = set()
        self.by_secret: dict[str, str] = {}

    def assign_stand_in(self, value: str) -> str:
        """Equal values get equal stand-ins. A value that the rest of the scenario discloses is its own stand-in."""
        if value in self.by_secret or self._is_disclosed(value):
            return self.by_secret.get(value, value)
        digest = "h" + hmac.digest(self._hash_key, os.fsencode(value), "sha256").hex()[:16]
        patterns = {wildcard: pattern for wildcard, pattern in self._wildcards.items() if pattern.fullmatch(value)}
        examples = (wildcard.replace("*", digest) for wildcard in patterns)
        candidates = [digest, *(text for text in examples if text not in self._assigned and text != value)]
        stand_in = max(candidates, key=lambda text: sum(bool(pattern.fullmatch(text)) for pattern in patterns.values()))
        self._assigned.add(stand_in)
        return self.by_secret.setdefault(value, stand_in)

    def _is_disclosed(self, value: str) -> bool:
        is_candidate = len(value) <= MAX_SHORT_LENGTH and value in self._public_text
        if not value or (is_candidate and re.search(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", self._public_text)):
            return True
        if len(value) > self._max_expanded_length:
            return False
        return any(
            fragment in template and client < client_count
            for fragment, client in _list_template_fragments(value)
            if fragment in self._template_text
            for template, client_count in self._templates
        )

    @cached_property
    def _wildcards(self) -> dict[str, re.Pattern[str]]:
        values = (value for scenario in self._scenarios for _, value in credentials.list_descriptor_values(scenario))
        return {value: re.compile(re.escape(value).replace(r"\*", ".*")) for value in values if "*" in value}

    @cached_property
    def _templates(self) -> set[tuple[str, int]]:
        """Each path and header value with a client placeholder, and its number of clients."""
        return {
            (text, traffic_class.clients)
            for scenario in self._scenarios
            for traffic_class in scenario.traffic.mix.values()
            for text in (traffic_class.path, *traffic_class.headers.values())
            if isinstance(text, str) and ("{client}" in text or "{address}" in text)
        }

    @cached_property
    def _max_expanded_length(self) -> int:
        return max((2 * len(template) for template, _ in self._templates), default=0)  # An address has 15 characters.

    @cached_property
    def _template_text(self) -> str:
        return "\n".join(template for template, _ in self._templates)

    @cached_property
    def _public_text(self) -> str:
        """The values that can end up in a descriptor or select a route, and that are stored as written."""
        texts = [self._template_text]
        for scenario in self._scenarios:
            texts += (value for _, value in credentials.list_descriptor_values(scenario))
            texts += (action.constant or "" for action in credentials.list_actions(scenario))
            texts += (value for _, value, _ in credentials.list_exact_matches(scenario))
            texts += (host for route in scenario.config.routes for host in route.hosts)
            texts += _list_public_request_values(scenario)
        configured = (
            value for scenario in self._scenarios for _, value in credentials.list_configured_credentials(scenario)
        )
        hashed = {value for value in configured if len(value) > MAX_SHORT_LENGTH}
        return ENV_PLACEHOLDER.sub("", "\n".join(set(texts) - hashed))


def _list_public_request_values(scenario: Scenario) -> Iterator[str]:
    """A cost is public too, because the history shows it."""
    cost_headers = re.findall(r'"format":"%req(?:uest_header)?\(([^)]+)\)%"', scenario.config.json_text.lower())
    for traffic_class in scenario.traffic.mix.values():
        path, _, query = traffic_class.path.partition("?")
        yield path
        for _, name, value in QUERY_PARAMETER.findall(query):
            if not is_credential_name(name, is_query=True):
                yield value
        for name, header in traffic_class.headers.items():
            if name in cost_headers:
                yield str(traffic_class.read_secrets().headers[name])
            elif isinstance(header, str) and not is_credential_name(name):
                yield header


def _list_template_fragments(value: str) -> Iterator[tuple[str, int]]:
    """Each template that expands to `value`, with the client index for which it does."""
    for digits in re.finditer(r"(?=([0-9]{1,6}))", value):
        for length in range(1, len(digits[1]) + 1):
            start, number = digits.start(), digits[1][:length]
            if number == str(client := int(number)):
                yield f"{value[:start]}{{client}}{value[start + length :]}", client
                yield value.replace(number, "{client}"), client
    if address := re.search(r"100(\.\d+){3}", value):
        yield value.replace(address[0], "{address}"), 0

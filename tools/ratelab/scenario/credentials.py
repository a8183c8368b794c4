"""Identifies credentials by the name of their header, parameter or descriptor key."""

from collections.abc import Iterator

from ratelab.envoy_config.buckets import read_local_entries
from ratelab.envoy_config.message import Message
from ratelab.envoy_config.routes import Action, RateLimit
from ratelab.envoy_config.secrets import is_credential_name
from ratelab.scenario.model import Scenario


def find_credential_keys(scenario: Scenario) -> set[str]:
    """The descriptor keys whose values are credentials."""
    keys = {
        node.key for ruleset in scenario.rulesets for _, node in ruleset.iterate_nodes() if is_credential_name(node.key)
    }
    for action in list_actions(scenario):
        kind, name = action.request_input or ("", "")
        if is_credential_name(name, is_query=kind != "header"):
            keys.add(action.key)
    return keys


def list_actions(scenario: Scenario) -> Iterator[Action]:
    return (action for message in _find_messages(scenario, "actions") for action in RateLimit("", message).actions)


def list_exact_matches(scenario: Scenario) -> Iterator[tuple[str, str, bool]]:
    """The name and the value of each exact matcher, and whether it is for a query parameter."""
    for field in ("headers", "query_parameters"):
        for message in _find_messages(scenario, field):
            for matcher in (item for item in message.get_list(field) if isinstance(item, Message)):
                if value := matcher.get("exact_match") or matcher.get_message("string_match").get("exact"):
                    yield str(matcher.get("name")), str(value), field != "headers"


def list_descriptor_values(scenario: Scenario) -> Iterator[tuple[str, str]]:
    """Each key and value pattern of the rules and of the local descriptors."""
    for ruleset in scenario.rulesets:
        yield from ((node.key, node.value) for _, node in ruleset.iterate_nodes())
    yield from (entry for message in _find_messages(scenario, "entries") for entry in read_local_entries(message))


def list_configured_credentials(scenario: Scenario) -> Iterator[tuple[str, str]]:
    """The name and the value of each exact credential in the rules and the config."""
    keys = find_credential_keys(scenario)
    yield from ((key, value) for key, value in list_descriptor_values(scenario) if key in keys and "*" not in value)
    yield from (
        (name, value) for name, value, is_query in list_exact_matches(scenario) if is_credential_name(name, is_query)
    )
    yield from (
        ("key", str(message["key"])) for message in _find_messages(scenario, "client") if "key" in message
    )  # api_key_auth


def _find_messages(scenario: Scenario, field: str) -> Iterator[Message]:
    return (message for message in scenario.config.messages if field in message)

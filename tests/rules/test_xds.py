"""Rules in the JSON form of xDS's RateLimitConfig."""

import pytest

from ratelab.errors import InputError
from ratelab.rules import RuleSet, parse_domain
from ratelab.rules.xds import TYPE_URL, convert_xds_config
from ratelab.yaml_document import parse_documents


def load_config(config):
    return RuleSet([parse_domain(convert_xds_config(config, "xds"))])


def test_protobuf_json_spellings_and_defaults_are_converted():
    descriptors = [
        {"key": "a", "value": "1.5", "rateLimit": {"unit": "MINUTE", "requestsPerUnit": "5"}, "shadowMode": True},
        {"key": "b", "rate_limit": {"unit": 7}, "metadata": {"camelCase": {"rateLimit": 1.5}}},
        {"key": "c", "rateLimit": {"unit": "UNKNOWN", "requestsPerUnit": 0, "unlimited": True}},
    ]
    first, second, third = load_config(
        {"@type": TYPE_URL, "name": "x", "domain": "d", "descriptors": descriptors}
    ).rules
    assert (first.label, str(first.windows[0]), first.shadow) == ("d.a_1.5", "5 per minute", True)
    assert (str(second.windows[0]), second.metadata) == ("0 per week", {"camelCase": {"rateLimit": 1.5}})
    assert third.windows == ()


def test_an_error_names_the_line_of_the_original_file():
    (config,) = parse_documents("domain: d\ndescriptors:\n- key: a\n  rateLimit: {unit: FORTNIGHT}", "dump.yaml")
    with pytest.raises(InputError, match=r"^dump\.yaml:4: fortnight is not a known unit"):
        load_config(config)

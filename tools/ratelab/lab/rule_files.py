"""The files in a limiter's rules directory."""

from collections.abc import Mapping
from urllib.parse import quote

from ansible_collections.ratelab.stack.plugins.module_utils.directory import RULES_DIRECTORY
from ratelab import yaml_document
from ratelab.rules import RuleSet, parse_domain
from ratelab.services import PROBE_DOMAIN, PROBE_PATH

_PROBE_RULES = f"""\
# The zero limit behind {PROBE_PATH}.
domain: {PROBE_DOMAIN}
descriptors:
  - key: probe
    rate_limit: {{unit: hour, requests_per_unit: 0}}
"""


def build_rule_files(texts: Mapping[str, str]) -> dict[str, str]:
    """Key each domain's text by its path in the lab directory, and add the probe domain."""
    return {get_rule_path(domain): text for domain, text in {**texts, PROBE_DOMAIN: _PROBE_RULES}.items()}


def add_probe_domain(ruleset: RuleSet) -> RuleSet:
    probe_domain = parse_domain(yaml_document.parse_documents(_PROBE_RULES, "the probe rules")[0])
    return RuleSet([*ruleset.domains.values(), probe_domain])


def get_rule_path(domain: str) -> str:
    name = quote(domain, safe="")
    return f"{RULES_DIRECTORY}/{'%2E' + name[1:] if name.startswith('.') else name}.yaml"  # Limiters skip dotfiles.

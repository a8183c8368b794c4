"""Builds rule files and rule sets from one-line descriptors."""

from ratelab import rules, yaml_document


def build_ruleset(*descriptors, domain="edge"):
    """Each descriptor is the inside of a YAML flow mapping, and gets a line of its own, from line 3 on."""
    documents = yaml_document.parse_documents(format_rule_file(*descriptors, domain=domain), "rules.yaml")
    return rules.RuleSet(map(rules.parse_domain, documents))


def format_rule_file(*descriptors, domain="edge"):
    return f"domain: {domain}\ndescriptors:\n" + "".join(f"- {{{descriptor}}}\n" for descriptor in descriptors)


def format_hourly_limit(count, extra_fields=""):
    return f"rate_limit: {{unit: hour, requests_per_unit: {count}, {extra_fields}}}"

DOCUMENTATION = """
name: rules
author: ratelab contributors (!UNKNOWN)
short_description: Validate rate limit rules
description:
  - The term is a list with one item for each domain, as a mapping or as the text of a rule file.
  - Returns the C(files) to deploy, and the C(listing) and C(digest) that a limiter reports once it has loaded them.
"""

import json
from typing import Any

from ansible.plugins.lookup import LookupBase


class LookupModule(LookupBase):
    def run(self, terms: list[Any], variables: Any = None, **options: Any) -> list[object]:
        # Imported here, so that ansible-doc works without the ratelab package.
        from ratelab import yaml_document
        from ratelab.lab import rule_files
        from ratelab.rules import RuleSet, parse_domain

        untagged = json.loads(json.dumps(terms[0]))
        texts = [rules if isinstance(rules, str) else yaml_document.dump_yaml(rules) for rules in untagged]
        domains = [parse_domain(yaml_document.parse_documents(text, "rules")[0]) for text in texts]
        files = rule_files.build_rule_files({domain.name: text for domain, text in zip(domains, texts, strict=True)})
        ruleset = rule_files.add_probe_domain(RuleSet(domains))
        return [{"files": files, "listing": ruleset.listing, "digest": ruleset.digest}]

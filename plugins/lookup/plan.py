DOCUMENTATION = """
name: plan
author: ratelab contributors (!UNKNOWN)
short_description: Assign a scenario's services to the hosts of the inventory
description: Returns each host's role variables as JSON. With the term C(groups) it only validates the groups.
"""

import json
from typing import Any

from ansible.plugins.lookup import LookupBase


class LookupModule(LookupBase):
    def run(self, terms: list[str], variables: Any = None, **options: Any) -> list[object]:
        # Imported here, so that ansible-doc works without the ratelab package.
        from ratelab.errors import InputError
        from ratelab.provision import events, inventory

        try:
            inventory.validate_groups(variables["groups"])
            if terms == ["groups"]:
                return [{}]
            from ratelab.provision import plan  # Imports pydantic, which `ratelab status` and `down` do not need.

            plans = plan.build_host_plans(variables["groups"], variables["hostvars"])
            # As text, because every template lookup makes a deep copy of all variables.
            return [{host: json.dumps(host_plan) for host, host_plan in plans.items()}]
        except InputError as error:
            events.emit_event("invalid_input", "", str(error))
            raise

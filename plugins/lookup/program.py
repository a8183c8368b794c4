DOCUMENTATION = """
name: program
author: ratelab contributors (!UNKNOWN)
short_description: Fetch a program on the controller, and describe how the host runs it
description:
  - The term is C(envoy), C(redis), C(valkey), C(ratelimit), C(services) or C(load).
  - Needs the facts of ratelab_preflight.
  - Returns C(command), C(revision), C(executable), and in C(outdated) the archives that the host lacks.
options:
  binary: {description: A path to use instead of the pinned build. Or one for each architecture., type: raw}
  on_host: {description: Whether that path is on the host., type: bool, default: false}
  needed: {description: If false nothing is fetched., type: bool, default: true}
"""

from dataclasses import asdict
from typing import Any

from ansible.plugins.lookup import LookupBase


class LookupModule(LookupBase):
    def run(self, terms: list[str], variables: Any = None, **options: Any) -> list[object]:
        # Imported here, so that ansible-doc works without the ratelab package.
        from ratelab.provision.programs import Program, resolve_program

        self.set_options(direct=options)  # type: ignore[no-untyped-call]
        settings, facts = self.get_options(), variables["ansible_facts"]  # type: ignore[no-untyped-call]
        program = Program([])
        if settings["needed"]:
            program = resolve_program(terms[0], facts["ratelab_host"], settings["binary"], settings["on_host"])
        checksums = facts["ratelab_checksums"]
        return [
            {
                "command": program.command,
                "executable": program.executable,
                "revision": " ".join(artifact.sha256 for artifact in program.artifacts),
                "outdated": [
                    asdict(artifact)
                    for artifact in program.artifacts
                    if checksums.get(artifact.name) != artifact.sha256
                ],
            }
        ]

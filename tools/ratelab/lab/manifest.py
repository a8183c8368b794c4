"""The description of a lab that each of its hosts stores, so that any controller can attach to it."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from ratelab.lab.service import Service
from ratelab.scenario.engine import Engine


@dataclass(frozen=True)
class LabManifest:
    name: str
    engine: Engine
    scenario: str
    services: list[Service]
    load_hosts: list[str]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys([*(service.host for service in self.services), *self.load_hosts]))

    def dump_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def parse_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"services": [Service(**service) for service in fields["services"]]})

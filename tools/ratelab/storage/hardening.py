"""The schema of `harden.json`."""

from typing import Literal

from pydantic import BaseModel


class Impact(BaseModel):
    admitted_beyond_quota: int
    failed_open: int
    false_rejections: int
    """Rejected requests that a working limiter would have admitted."""
    added_p99: float | None
    """In seconds, above the p99 latency of the unchanged config outside the faults."""
    recovery: float | None
    """In seconds. None if it could not be measured."""


class Goal(BaseModel):
    """For a whole run."""

    max_failed_open: int
    max_false_rejections: int

    def is_met(self, impact: Impact) -> bool:
        return impact.failed_open <= self.max_failed_open and impact.false_rejections <= self.max_false_rejections


class Trial(BaseModel):
    mitigations: list[str]
    """Empty for the config as it is."""
    directory: str
    """Its run directory, relative to `harden.json`."""
    total: Impact
    """Includes the requests outside the faults."""
    faults: list[Impact]
    """In the order of `Hardening.faults`."""
    problem: str | None = None
    """Why it cannot be recommended, whatever its counts."""

    @property
    def name(self) -> str:
        return " + ".join(self.mitigations) or "as it is"


class Hardening(BaseModel):
    format: Literal[1] = 1
    scenario: str
    engine: str
    command: str
    faults: list[str]
    descriptions: dict[str, str] = {}
    """What each mitigation changes."""
    trials: list[Trial] = []
    """The first is the config as it is."""
    skipped: dict[str, str] = {}
    """The reason for each candidate that has no trial."""
    goal: Goal | None = None
    """None if the search was interrupted."""
    verifications: list[Trial] = []
    """Each repeats a trial that met the goal, in a new lab."""
    recommendation: list[str] | None = None
    """The mitigations of the last verification, if that met the goal. Empty if no change is needed."""
    patch: str = ""
    manual_steps: list[str] = []
    """The parts of the recommendation that the patch cannot hold."""

"""The cards of the guided labs: bundled scenarios, which are run and analyzed as by `ratelab run`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from ratelab.errors import InputError
from ratelab.scenario import engine, loading
from ratelab.scenario.expect import Outcomes
from ratelab.scenario.model import Scenario
from ratelab.storage.result import Expectation, Result, Verdict
from ratelab.tutorial.grading import STEPS
from ratelab.ui.session import LabSession

GUIDED_LABS = (
    "one-limiter",
    "private-counters",
    "shared-counter",
    "fail-open",
    "fail-closed",
    "token-bucket",
    "two-envoys",
)


class Card(BaseModel):
    description: str
    expectations: list[Expectation]
    """`observed` is empty until there is a verdict."""
    unavailable_reason: str = ""
    verdict: Verdict | None = None
    failed_checks: list[str] = []
    run_directory: Path | None = Field(default=None, exclude=True)

    @classmethod
    def from_scenario(cls, scenario: Scenario, session: LabSession) -> Self:
        expectations = [
            Expectation(name=name, expected=str(expected), observed="", met=False)
            for name, expected in list_expectations(scenario)
        ]
        reason = _explain_unavailability(scenario, session)
        return cls(description=scenario.description, expectations=expectations, unavailable_reason=reason)

    @classmethod
    def from_result(cls, result: Result, run_directory: Path) -> Self:
        failed_checks = [
            f"{check.name}: {check.detail}"
            for check in result.checks
            if check.verdict in ("fail", "inconclusive") and not check.expected and check.name != "expect"
        ]
        return cls(
            description=result.description,
            expectations=result.expectations,
            verdict=result.verdict,
            failed_checks=failed_checks,
            run_directory=run_directory.absolute(),
        )


def load_guided_lab(name: str) -> Scenario:
    """Load by path, so that a file of the same name in the working directory cannot shadow the scenario."""
    return loading.load_scenario(loading.list_bundled_scenarios()[name])


def list_expectations(scenario: Scenario) -> Iterator[tuple[str, object]]:
    """Yield every key of `expect`, with the name and the position that it has in `Result.expectations`."""
    expect = scenario.expect
    for prefix, outcomes in [("", expect), *((f"{name} ", outcomes) for name, outcomes in expect.classes.items())]:
        yield from ((prefix + key, count) for key in Outcomes.model_fields if (count := getattr(outcomes, key)))
    yield from ((f"reason {reason}", count) for reason, count in expect.reasons.items())
    yield from expect.figures.items()
    durations = {"p50 latency": expect.p50, "p99 latency": expect.p99, "recovery": expect.recovery}
    yield from ((name, duration) for name, duration in durations.items() if duration)
    yield from expect.checks.items()
    if scenario.steps:
        yield "steps done", len(STEPS)


def _explain_unavailability(scenario: Scenario, session: LabSession) -> str:
    try:
        engine.validate_scenario(scenario, session.lab.engine)
    except InputError:
        return "Needs the bundled limiter."
    try:
        session.require_same_engine()
    except InputError as error:
        return str(error)
    return ""

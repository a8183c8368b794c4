"""The `ratelab` fixture. pytest loads this module in every project, so it imports the API only on first use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from ratelab.api import LimitInspector, RunningLab, Scenario, StrPath

_T = TypeVar("_T")


class RatelabFixture:
    """Its methods take the arguments of `load_setup`, with paths relative to the test file.

    The tests of one module share a lab for each setup.
    """

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self._directory, self._cleanup = directory, cleanup
        self._resources: dict[str, Any] = {}

    def start_lab(
        self,
        scenario: "StrPath | None" = None,
        *,
        rules: "StrPath | Sequence[StrPath]" = (),
        envoy: "StrPath | None" = None,
        overrides: Sequence[str] = (),
    ) -> "RunningLab":
        """A lab with empty counters and no fault."""
        from ratelab.api import start_lab

        lab, is_new = self._get_resource(start_lab, scenario, rules, envoy, overrides)
        if not is_new:
            lab.reset()
        return lab

    def inspect_limits(
        self,
        scenario: "StrPath | None" = None,
        *,
        rules: "StrPath | Sequence[StrPath]" = (),
        envoy: "StrPath | None" = None,
        overrides: Sequence[str] = (),
    ) -> "LimitInspector":
        from ratelab.api import inspect_limits

        return self._get_resource(inspect_limits, scenario, rules, envoy, overrides)[0]

    def _get_resource(
        self,
        start: Callable[["Scenario"], AbstractContextManager[_T]],
        scenario: Any,
        rules: Any,
        envoy: Any,
        overrides: Sequence[str],
    ) -> tuple[_T, bool]:
        from ratelab.api import load_setup

        key = repr([start, scenario, rules, envoy, overrides])
        if is_new := key not in self._resources:
            rule_paths = [self._directory / path for path in ([rules] if isinstance(rules, str | Path) else rules)]
            is_file = scenario and (self._directory / scenario).is_file()
            source = self._directory / scenario if is_file else scenario
            setup = load_setup(source, rules=rule_paths, envoy=envoy and self._directory / envoy, overrides=overrides)
            self._resources[key] = self._cleanup.enter_context(start(setup))
        return self._resources[key], is_new


@pytest.fixture(scope="module", name="ratelab")
def provide_ratelab(request: pytest.FixtureRequest) -> Iterator[RatelabFixture]:
    """Starts labs, and asks Envoy which limits a request meets."""
    with ExitStack() as cleanup:
        yield RatelabFixture(request.path.parent, cleanup)

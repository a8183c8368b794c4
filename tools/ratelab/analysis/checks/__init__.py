"""One module for each name in `CheckName`. Its docstring states what holds, and `evaluate_check` decides it."""

from array import array
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple, get_args

from ratelab.analysis.context import AnalysisContext
from ratelab.scenario.expect import CheckName
from ratelab.storage.arrays import IntArray
from ratelab.storage.result import Check, CheckVerdict


class CheckResult(NamedTuple):
    verdict: CheckVerdict
    detail: str
    rows: IntArray | None = None
    """The requests that `detail` refers to."""


def evaluate_checks(context: AnalysisContext) -> list[Check]:
    checks = []
    for name in get_args(CheckName):
        module = import_module(f"{__name__}.{name}")
        result: CheckResult = module.evaluate_check(context)
        rows: Sequence[int] = () if result.rows is None else array("I", result.rows.astype("uint32").tobytes())
        expected = context.run.scenario.expect.checks.get(name)
        description = module.__doc__ or ""
        checks.append(
            Check(
                name=name,
                description=description,
                verdict=result.verdict,
                detail=result.detail,
                expected=expected,
                rows=rows,
            )
        )
    return checks

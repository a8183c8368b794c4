"""The eight-step tutorial: runs the steps on a lab, and grades their artifacts."""

from ratelab.tutorial.execution import find_incompatibility, run_steps

__all__ = ["find_incompatibility", "run_steps"]

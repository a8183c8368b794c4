"""Flattens nested variants and hosts. Each is named by its path below the top run directory."""

from ratelab.storage.result import Result


def has_parts(result: Result) -> bool:
    return bool(result.parts or result.failures)


def collect_runs(result: Result) -> dict[str, Result]:
    """The leaves of the tree. A result without parts is its own leaf, with an empty name."""
    if not has_parts(result):
        return {"": result}
    return {
        f"{name}/{path}".rstrip("/"): run
        for name, part in result.parts.items()
        for path, run in collect_runs(part).items()
    }


def collect_failures(result: Result) -> dict[str, str]:
    """The error of each part that could not be run."""
    return {
        f"{name}/{path}": error for name, part in result.parts.items() for path, error in collect_failures(part).items()
    } | result.failures

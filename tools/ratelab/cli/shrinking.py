"""What `ratelab run` does after a schedule of random faults has failed."""

from pathlib import Path
from typing import Any

from ratelab.cli import arm_interrupts
from ratelab.cli.lab import show_host_progress
from ratelab.cli.terminal import stderr_console, stdout_console
from ratelab.formatting import format_count, format_list
from ratelab.lab.location import LabLocation
from ratelab.runner.plan import RunPlan
from ratelab.runner.shrinking import list_failures, shrink_faults
from ratelab.scenario.faults import Fault
from ratelab.scenario.loading import load_scenario
from ratelab.storage.result import Result
from ratelab.storage.run_directory import RunDirectory
from ratelab.yaml_document import dump_yaml, read_documents


def shrink_failed_run(plan: RunPlan, location: LabLocation, path: Path) -> None:
    result = Result.model_validate_json((path / "result.json").read_bytes())
    if not (failures := list_failures(result)):  # Variants and classes of labs have no checks of their own.
        return
    stderr_console.print("\nLooking for the fewest faults that still fail. Each trial repeats the load; Ctrl-C stops.")
    arm_interrupts()
    with show_host_progress() as progress:
        faults = shrink_faults(plan, failures, location, path / "shrinking", progress)
    if faults is None:
        stdout_console.print(
            "The same faults passed on a second run, so the failure depends on timing. It is not shrunk."
        )
        return
    text = _dump_scenario(RunDirectory(path).scenario, faults)
    (path / "shrunk.yaml").write_text(text, encoding="utf-8")
    remainder = format_count(len(faults), "fault") if faults else "no fault at all"
    stdout_console.print(f"\n# Still fails {format_list(sorted(failures))} with {remainder}: {path / 'shrunk.yaml'}")
    stdout_console.print(text)


def _dump_scenario(stored_path: Path, faults: list[Fault]) -> str:
    """From the stored scenario, which has no secrets, and without the settings that are at their defaults."""
    document: Any = read_documents(stored_path)[0]
    settings = load_scenario(stored_path).model_dump(mode="json", by_alias=True, exclude_defaults=True)
    shortened = {
        key: value if key in ("lab", "routes", "traffic", "expect") else document[key]
        for key, value in settings.items()
    }
    return dump_yaml(shortened | {"faults": [fault.dump_keys() for fault in faults]})

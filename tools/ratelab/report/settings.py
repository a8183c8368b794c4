"""How each of several runs was started, and the settings in which they differ."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from ratelab.formatting import format_list, truncate_text
from ratelab.report.run_tree import collect_runs
from ratelab.report.tables import Column, Table
from ratelab.scenario.loading import load_scenario
from ratelab.storage.result import Result
from ratelab.storage.run_directory import RunDirectory

_MAX_VALUE_LENGTH = 80
# Each run hashes its secrets with its own key, so equal secrets would show as a difference.
_HASHED_SECRET = re.compile(r"h[0-9a-f]{16}")


def build_settings_table(result: Result, root_directory: Path, max_settings: int) -> Table:
    runs = collect_runs(result)
    settings = [_read_settings(run, root_directory / name) for name, run in runs.items()]
    keys = dict.fromkeys(key for values in settings for key in values)
    differing_keys = [key for key in keys if len({values.get(key) for values in settings}) > 1]
    differences = [
        [f"{key}={truncate_text(values[key], _MAX_VALUE_LENGTH)}" for key in differing_keys if key in values]
        for values in settings
    ]
    placeholder = ["the defaults" if differing_keys else "none"]
    return Table(
        [
            Column("Run", list(runs), "text"),
            Column("Started", [format_date(run.started) for run in runs.values()]),
            Column("Command", [run.command for run in runs.values()], "text"),
            Column(
                "Differing settings", [format_list(row or placeholder, max_settings) for row in differences], "text"
            ),
        ]
    )


def format_date(unix_time: float | None) -> str:
    return "" if unix_time is None else f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M} UTC"


def _read_settings(run: Result, run_directory: Path) -> dict[str, str]:
    """Loading fills in the defaults, so the runs of different releases have the same keys."""
    scenario = load_scenario(RunDirectory(run_directory).scenario)
    excluded = {"name", "description", "expect", "variants", "rules"}
    settings = scenario.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=excluded)
    if scenario.activate:
        settings["activate"]["rules"] = scenario.activate.rules
    return dict(_flatten_value({"engine": run.engine, "rules": scenario.rules, **settings, "version": run.versions}))


def _flatten_value(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Keys are dotted paths, as `--set` takes them."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten_value(child, f"{path}.{key}" if path else str(key))
    else:
        yield path, _HASHED_SECRET.sub("SECRET", value) if isinstance(value, str) else json.dumps(value)

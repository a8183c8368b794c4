"""Combines separate runs into one result, as if they were variants."""

import os
import shlex
from pathlib import Path

from ratelab.analysis.analyzer import analyze_run
from ratelab.errors import InputError
from ratelab.formatting import format_list
from ratelab.report.rendering import is_generated_page, render_html, replace_file
from ratelab.report.run_tree import has_parts
from ratelab.storage.result import Result, get_worst_verdict
from ratelab.storage.stored_run import open_run


def write_comparison(run_directories: list[Path], output_file: Path) -> tuple[Result, Path]:
    """Returns the result, and the directory to which the names of its parts are relative."""
    if os.path.lexists(output_file) and not is_generated_page(output_file):
        raise InputError(output_file, "exists and is not a ratelab page", "Delete it, or name another with --out.")
    if len(run_directories) > 1:
        result, root_directory = _combine_runs(run_directories)
    else:
        result, root_directory = analyze_run(open_run(run_directories[0])), run_directories[0]
    if not has_parts(result):
        raise InputError(root_directory, "has no variants or hosts to compare", "Name a second run directory.")
    replace_file(output_file, render_html(result, root_directory, output_file.parent))
    return result, root_directory


def _combine_runs(run_directories: list[Path]) -> tuple[Result, Path]:
    absolute_paths = [Path(os.path.normpath(directory.absolute())) for directory in run_directories]
    root_directory = Path(os.path.commonpath([path.parent for path in absolute_paths]))
    parts: dict[str, Result] = {}
    for directory, path in zip(run_directories, absolute_paths, strict=True):
        if (name := str(path.relative_to(root_directory))) in parts:
            raise InputError(directory, "is named twice", "Name each run directory once.")
        parts[name] = analyze_run(open_run(directory))
    result = Result(
        verdict=get_worst_verdict(part.verdict for part in parts.values()),
        scenario="Comparison",
        description=format_list(dict.fromkeys(part.scenario for part in parts.values())),
        engine=next(iter(parts.values())).engine,
        command=shlex.join(["ratelab", "compare", *map(str, run_directories)]),
        parts=parts,
    )
    return result, root_directory

"""`ratelab check`."""

import json
from argparse import Namespace
from typing import get_args

from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.errors import InputError
from ratelab.formatting import format_count
from ratelab.importer.formats import build_json, build_sarif
from ratelab.importer.linter import ConfigLinter
from ratelab.rules.findings import WarningId, split_warning_ids, summarize_findings
from ratelab.yaml_document import suggest_alternative


def check_files(args: Namespace) -> int:
    linter = ConfigLinter(args.files, _parse_warning_ids(args.ignore), args.drop_filter)
    if args.format == "text":
        _print_text(linter, args)
    else:
        print(json.dumps((build_json if args.format == "json" else build_sarif)(linter), indent=2))
    return InputError.exit_code if linter.errors else int(args.strict and bool(linter.warnings))


def _parse_warning_ids(values: list[str]) -> list[str]:
    warning_ids = split_warning_ids(values)
    for warning_id in warning_ids:
        if warning_id not in (valid_ids := get_args(WarningId)):
            raise InputError("--ignore", f"unknown warning id {warning_id}", suggest_alternative(warning_id, valid_ids))
    return warning_ids


def _print_text(linter: ConfigLinter, args: Namespace) -> None:
    first_uses: dict[str, str] = {}
    for location, feature in linter.bundled_features:
        note = f"{location}: {feature} needs the bundled engine, since envoyproxy/ratelimit does not have it."
        first_uses.setdefault(feature, note)
    warnings = summarize_findings(linter.warnings)
    print_messages(stdout_console, "read", linter.summaries)
    print_messages(stdout_console, "note", first_uses.values())
    print_messages(stdout_console, "not checked", linter.omissions)
    print_messages(stdout_console, "warning", warnings)
    print_messages(stderr_console, "error", linter.errors)
    warning_count = format_count(len(warnings), "warning") if warnings else "no warnings"
    if linter.errors:
        if any(path.is_dir() for path in args.files):
            note = "A limiter reads every file in a directory. To skip some, name the others."
            print_messages(stderr_console, "note", [note])
    elif args.strict and warnings:
        fix = "To accept one, pass --ignore ID, or write # ratelab: ignore ID on its line"
        print_messages(stderr_console, "error", [f"{warning_count}, which --strict does not allow. {fix}"])
    else:
        print_messages(stdout_console, "ok", [f"valid, with {warning_count}"])

"""`ratelab rules diff`."""

import json
from argparse import Namespace
from collections.abc import Sequence

from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.formatting import sanitize_text
from ratelab.report import rule_changes
from ratelab.rules.diff import RuleChange, diff_rules
from ratelab.scenario.candidate import read_candidate


def run_diff(args: Namespace) -> int:
    changes = diff_rules(read_candidate([args.old]).ruleset, read_candidate([args.new]).ruleset)
    if args.format == "json":
        warnings = list(rule_changes.list_warnings(changes))
        print(json.dumps({"changes": rule_changes.serialize_changes(changes), "warnings": warnings}, indent=2))
    elif args.format == "markdown":
        print(rule_changes.format_markdown(changes))
    else:
        print_changes(changes)
    return 0


def print_changes(changes: Sequence[RuleChange]) -> None:
    stdout_console.print(rule_changes.format_text(changes))
    print_messages(stderr_console, "warning", map(sanitize_text, rule_changes.list_warnings(changes)))

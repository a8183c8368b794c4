"""`ratelab rules activate`."""

import sys
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress

from rich.prompt import Confirm

from ratelab.cli.arguments import get_location
from ratelab.cli.lab import report_failures, show_host_progress
from ratelab.cli.rule_diff import print_changes
from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.errors import InputError
from ratelab.formatting import format_count, format_list
from ratelab.lab import rollout
from ratelab.lab.lab import Lab
from ratelab.provision import lifecycle
from ratelab.rules.diff import RuleChange, diff_rules
from ratelab.rules.findings import summarize_findings
from ratelab.scenario.candidate import lint_candidate, overlay_rules, read_candidate
from ratelab.scenario.model import RuleSource


def run_activate(args: Namespace) -> int:
    candidate = read_candidate(args.candidate)
    with lifecycle.attach_labs(get_location(args)) as fleet:
        for lab in fleet.labs:  # Validate for all labs before changing any.
            rollout.validate_rules(lab, candidate.ruleset)
        changes = _review_changes(fleet.labs, candidate)
        if args.dry_run:
            stdout_console.print("Nothing was changed.")
            return report_failures(fleet.failures)
        if (labels := {change.rule.label: None for change in changes if change.removes_limit}) and not args.yes:
            _confirm_removal(list(labels))
        with show_host_progress() as progress:

            def activate_on_lab(lab: Lab) -> str:
                rules = overlay_rules(lab.scenario, candidate)
                ruleset = rollout.activate_rules(lab, rules, fleet.create_progress_reporter(lab, progress))
                return (
                    f"digest {ruleset.digest}" if lab.engine == "bundled" else "checksum, /rlconfig and load counters"
                )

            confirmations = fleet.run_on_labs(activate_on_lab)
    for name, confirmation in confirmations.items():
        stdout_console.print(f"{name}: the rules are in force on every limiter, confirmed by {confirmation}")
    return report_failures(fleet.failures)


def _review_changes(labs: list[Lab], candidate: RuleSource) -> list[RuleChange]:
    """Print the changes once for all labs that have the same rules."""
    labs_by_digest = defaultdict(list)
    for lab in labs:
        labs_by_digest[lab.scenario.ruleset.digest].append(lab)
    all_changes = []
    for group in labs_by_digest.values():
        if len(labs_by_digest) > 1:
            stdout_console.print(f"==> {format_list(lab.name for lab in group)} <==", style="bold")
        scenario = group[0].scenario
        print_changes(changes := diff_rules(scenario.ruleset, overlay_rules(scenario, candidate).ruleset))
        all_changes += changes
    warnings = (finding for lab in labs for finding in lint_candidate(lab.scenario, candidate))
    print_messages(stderr_console, "warning", summarize_findings(dict.fromkeys(warnings)))
    return all_changes


def _confirm_removal(labels: list[str]) -> None:
    limits = format_count(len(labels), "limit")
    with suppress(EOFError):
        if sys.stdin.isatty() and Confirm.ask(f"Remove {limits}?", console=stderr_console, default=False):
            return
    cause = f"the candidate removes {limits}, so these descriptors would not be limited. Nothing was changed"
    raise InputError(format_list(labels), cause, "A candidate replaces its whole domain. To confirm, add --yes.")

"""`ratelab rules preview` on a run directory."""

from argparse import Namespace
from collections.abc import Sequence

from ratelab.cli.rule_diff import print_changes
from ratelab.cli.tables import print_table
from ratelab.cli.terminal import stdout_console
from ratelab.envoy_config.sources import load_envoy_config
from ratelab.errors import InputError
from ratelab.formatting import format_count, sanitize_text
from ratelab.preview.runs import Effect, OutcomeChange, RunPreview, list_runs, preview_run
from ratelab.report.tables import Column, Table
from ratelab.scenario.candidate import read_candidate
from ratelab.storage.stored_run import open_run

_LOG_OPTIONS = ("log_format", "field", "json", "show_clients", "current", "current_envoy", "out")


def run_preview(args: Namespace) -> int:
    if args.log:
        from ratelab.cli.log_preview import run_log_preview  # slow to import

        return run_log_preview(args)
    for option in filter(vars(args).get, _LOG_OPTIONS):
        raise InputError(f"--{option.replace('_', '-')}", "needs --log", "Name an access log, or remove the flag.")
    rule_paths = [*args.paths[:-1], *(args.rules or ())]
    if not args.paths or not (rule_paths or args.envoy):
        raise InputError(
            "rules preview", "needs a change and traffic", "Give CANDIDATE RUN, or --rules FILE --log FILE."
        )
    candidate, config, path = read_candidate(rule_paths), args.envoy and load_envoy_config(args.envoy), args.paths[-1]
    for run in list_runs(open_run(path)):
        if run.directory.path != path:
            stdout_console.print(f"==> {run.directory.path.relative_to(path)} <==", style="bold")
        _print_preview(preview_run(run, candidate, config))
    return 0


def _print_preview(preview: RunPreview) -> None:
    print_changes(preview.rule_changes)
    total = sum(effect.requests for effect in preview.classes)
    tables = [_build_effect_table("Class", preview.classes)]
    if changed := sum(effect.changed for effect in preview.classes):
        clients = format_count(preview.affected_client_count, "client")
        headline = f"{changed:,} of {total:,} requests would change outcome, for {clients}."
        tables += [_build_change_table(preview.changes), _build_effect_table("Most affected", preview.clients)]
    elif preview.caveats:
        headline = f"Inconclusive: the run cannot fully test {format_count(len(preview.caveats), 'changed rule')}."
    else:
        headline = f"None of {total:,} requests would change outcome."
    stdout_console.print(f"\n{headline}", style="bold")
    for label, caveat in preview.caveats.items():
        stdout_console.print(sanitize_text(f"{label} is not fully tested: {caveat}."))
    stdout_console.print()
    for table in tables:
        print_table(table)
    for note in preview.notes:
        stdout_console.print(note)


def _build_effect_table(heading: str, effects: Sequence[Effect]) -> Table:
    return Table(
        [
            Column(heading, [effect.subject for effect in effects], "text"),
            Column("Requests", [f"{effect.requests:,}" for effect in effects]),
            Column("Changed", [f"{effect.changed:,}" for effect in effects]),
            Column("Limited", [_format_counts(effect.limited) for effect in effects]),
            Column("Limited in shadow", [_format_counts(effect.in_shadow) for effect in effects]),
        ]
    )


def _build_change_table(changes: Sequence[OutcomeChange]) -> Table:
    return Table(
        [
            Column("Rule", [change.rule for change in changes], "text"),
            Column("Class", [change.traffic_class for change in changes], "text"),
            Column("Outcome", [f"{change.before} -> {change.after}" for change in changes], "text"),
            Column("Requests", [f"{change.requests:,}" for change in changes]),
        ]
    )


def _format_counts(counts: tuple[int, int]) -> str:
    return " -> ".join(f"{count:,}" for count in dict.fromkeys(counts))

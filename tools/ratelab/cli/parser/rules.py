"""The arguments of `ratelab rules`."""

from argparse import ArgumentParser

from ratelab.cli.parser.options import AddCommand, add_location, add_path, add_subcommands

_RULE_PATHS = "rule files, or directories of them"


def add_commands(add_command: AddCommand) -> None:
    add_rules_command = add_subcommands(
        add_command("rules", "", "review a rule change against traffic, and roll it out")
    )
    diff = add_rules_command("diff", "rule_diff:run_diff", "list the limits that differ between two rule sets")
    add_path(diff, "old", metavar="OLD", help="a rule file, or a directory of them")
    add_path(diff, "new", metavar="NEW", help="the same, after the change")
    diff.add_argument("--format", choices=("text", "json", "markdown"), default="text", help="default: text")
    diff.add_argument("--json", dest="format", action="store_const", const="json", help="the same as --format json")

    preview = add_rules_command("preview", "preview:run_preview", "show what candidate rules would have rate limited")
    add_path(
        preview,
        "paths",
        nargs="*",
        metavar="CANDIDATE... RUN",
        help=f"without --log: {_RULE_PATHS}, then a run directory",
    )
    _add_log_options(preview, is_required=False)
    add_path(preview, "--current", nargs="+", action="extend", metavar="FILE", help="compare with these rules")
    add_path(preview, "--current-envoy", metavar="FILE", help="compare with this Envoy config")
    add_path(preview, "--out", metavar="PATH", help="an .html file or an empty directory (default: under runs/)")

    suggest = add_rules_command(
        "suggest", "log_preview:run_suggest", "find the lowest limits that meet a goal on an access log"
    )
    _add_log_options(suggest, is_required=True)
    suggest.add_argument(
        "--max-limited-clients",
        default="0.1%",
        metavar="GOAL",
        help="the share or the number of a rule's clients that may be rate limited (default: 0.1%%)",
    )
    add_path(suggest, "--out", metavar="PATH", help="a new .yaml file or an empty directory (default: under runs/)")

    activate = add_rules_command("activate", "rollout:run_activate", "activate candidate rules on every limiter")
    add_path(activate, "candidate", nargs="+", metavar="CANDIDATE", help=_RULE_PATHS)
    activate.add_argument("--dry-run", action="store_true", help="only show what would change")
    activate.add_argument("--yes", action="store_true", help="do not prompt before removing a limit")
    add_location(activate)


def _add_log_options(command: ArgumentParser, is_required: bool) -> None:
    files = {"nargs": "+", "action": "extend", "metavar": "FILE", "required": is_required}
    add_path(command, "--log", help="access logs: plain, gzip or zstd, in any order", **files)
    add_path(command, "--rules", help=_RULE_PATHS, **files)
    add_path(command, "--envoy", metavar="FILE", help="take the descriptors from this Envoy config")
    command.add_argument("--log-format", metavar="FORMAT", help="an Envoy format string (default: detected)")
    command.add_argument(
        "--field", action="append", default=[], metavar="NAME=HEADER", help="read a header from a field of the log"
    )
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.add_argument(
        "--show-clients", action="store_true", help="write client values, not hashes, to the report and the JSON"
    )

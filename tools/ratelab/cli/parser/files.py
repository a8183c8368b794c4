"""The arguments of the commands that read a user's files."""

from pathlib import Path

from ratelab.cli.parser.options import (
    AddCommand,
    add_envoy_options,
    add_header,
    add_path,
    add_scenario,
)


def add_commands(add_command: AddCommand) -> None:
    init = add_command(
        "init", "init:init_project", "write a scenario and an inventory, from your own rules if you have them"
    )
    add_path(init, "rules", nargs="*", metavar="RULES", help="rule files, or manifests that hold them")
    add_path(init, "--envoy", metavar="FILE", help="your Envoy config or config dump, which the lab runs")
    add_envoy_options(init)
    add_path(init, "--out", default=Path(), metavar="DIR", help="the output directory (default: the current one)")
    check = add_command("check", "check:check_files", "lint rule files, scenarios and Envoy configs")
    add_path(
        check, "files", nargs="+", metavar="FILE", help="files, directories of rule files, or bundled scenario names"
    )
    check.add_argument("--strict", action="store_true", help="exit with 1 if there are warnings")
    check.add_argument(
        "--ignore", action="append", default=[], metavar="ID[,ID]", help="accept the warnings with these ids"
    )
    check.add_argument("--format", choices=["text", "json", "sarif"], default="text", help="the format of stdout")
    add_envoy_options(check)
    explain = add_command(
        "explain", "explain:explain_requests", "show which rule and counter a request matches, or why none"
    )
    add_scenario(explain)
    add_envoy_options(explain, drops_filters=False)
    explain.add_argument("--path", help="the request's path (default: one request of each traffic class)")
    explain.add_argument("--method", default="GET", help="the request's method (default: GET)")
    add_header(explain, "a header of the request")

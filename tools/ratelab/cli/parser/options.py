"""The options that several commands share."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

AddCommand = Callable[[str, str, str], ArgumentParser]
"""Takes the name, the handler as `module:function`, and the summary."""


def add_subcommands(parent: ArgumentParser) -> AddCommand:
    commands = parent.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, handler: str, summary: str) -> ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.set_defaults(handler=handler, ratelimit=None)
        return parser

    return add_command


def add_path(command: Any, *names: str, **settings: Any) -> None:
    settings.setdefault("type", Path)
    action: Any = command.add_argument(*names, **settings)
    action.complete = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}


def add_scenario(command: ArgumentParser, default: str = "two-envoys") -> None:
    help_text = f"a file, or a bundled name (default: {default})"
    add_path(command, "scenario", type=str, nargs="?", default=default, metavar="SCENARIO", help=help_text)
    command.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override one value of the scenario"
    )


def add_location(command: ArgumentParser, provisions: bool = False) -> None:
    add_path(command, "-i", "--inventory", help="an Ansible inventory (default: a lab on this machine, without root)")
    if provisions:
        add_path(
            command, "--ratelimit", metavar="BINARY", help="run this envoyproxy/ratelimit, not the bundled limiter"
        )


def add_output(command: ArgumentParser) -> None:
    add_path(command, "--out", metavar="DIR", help="the output directory, which must be empty (default: under runs/)")


def add_header(command: Any, help_text: str) -> None:
    command.add_argument("-H", "--header", action="append", default=[], metavar="'NAME: VALUE'", help=help_text)


def add_envoy_options(command: ArgumentParser, drops_filters: bool = True) -> None:
    add_path(command, "--envoy-binary", metavar="PATH", help="run this Envoy, not the bundled version")
    if drops_filters:
        help_text = "remove this filter from the Envoy config, because it cannot run in a lab"
        command.add_argument("--drop-filter", action="append", default=[], metavar="NAME", help=help_text)

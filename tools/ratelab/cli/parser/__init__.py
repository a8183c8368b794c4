"""The argument parser. It imports nothing slow, because every command builds all of it."""

from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import Any

from ratelab.cli.parser import catalog, files, labs, reports, rules, runs, sizing
from ratelab.cli.parser.options import add_subcommands

EPILOG = """Arguments after -- go to Ansible, such as --limit or --ask-become-pass.
Exit codes: 0 pass, 1 fail, 2 invalid usage or input, 3 inconclusive,
4 a lab error or an unexpected error, 130 interrupted."""


class _VersionAction(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import, and needed only here

        print(f"ratelab {version('ratelab')}")
        parser.exit()


def parse_arguments(argv: list[str]) -> Namespace:
    separator = argv.index("--") if "--" in argv else len(argv)
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv[:separator])
    args.ansible = argv[separator + 1 :]
    if "inventory" not in args:  # The command runs no Ansible.
        unknown += args.ansible
    if unknown:
        hint = ". Ansible's go after --, as in: -- --limit HOST" if vars(args).get("inventory") else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return args


def build_parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="ratelab",
        description="Build a real Envoy rate-limiting stack, load it, inject faults, and prove what it admitted.",
        epilog=EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    add_command = add_subcommands(root)
    for module in (runs, sizing, reports, labs, files, rules, catalog):
        module.add_commands(add_command)
    return root

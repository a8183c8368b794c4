"""The arguments of `ratelab scenarios` and `ratelab completion`."""

from ratelab.cli.parser.options import AddCommand


def add_commands(add_command: AddCommand) -> None:
    scenarios = add_command("scenarios", "catalog:show_scenarios", "list the bundled scenarios, or print one")
    selection = scenarios.add_mutually_exclusive_group()
    selection.add_argument("name", nargs="?", metavar="NAME", help="the scenario to print")
    selection.add_argument("--schema", action="store_true", help="print the JSON Schema, for editors")
    completion = add_command("completion", "catalog:print_completion", "print a shell completion script")
    completion.add_argument("shell", choices=["bash", "zsh", "tcsh"], help="the shell")

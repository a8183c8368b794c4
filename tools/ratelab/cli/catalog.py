"""`ratelab scenarios` and `ratelab completion`."""

import json
from argparse import Namespace

import shtab
from rich.table import Table

from ratelab.cli.parser import build_parser
from ratelab.cli.terminal import stdout_console
from ratelab.scenario import loading


def show_scenarios(args: Namespace) -> int:
    if args.schema:
        print(json.dumps(loading.build_schema(), indent=2))
    elif args.name:
        print(loading.find_scenario(args.name).read_text(encoding="utf-8"), end="")
    else:
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column(style="bold", no_wrap=True)
        for name, path in loading.list_bundled_scenarios().items():
            table.add_row(name, loading.load_scenario(path).description)
        stdout_console.print(table, soft_wrap=False)
    return 0


def print_completion(args: Namespace) -> int:
    print(shtab.complete(build_parser(), args.shell))
    return 0

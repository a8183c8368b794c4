"""The arguments of the commands that show results, and of `ratelab harden`."""

from ratelab.cli.parser.options import AddCommand, add_envoy_options, add_location, add_output, add_path, add_scenario


def add_commands(add_command: AddCommand) -> None:
    harden = add_command(
        "harden", "harden:run_harden", "try mitigations under faults, and patch your config with the best"
    )
    add_scenario(harden)
    harden.set_defaults(scenario=None)  # Only a scenario that is named brings its own faults.
    add_location(harden, provisions=True)
    add_output(harden)
    add_path(harden, "--rules", action="append", metavar="FILE", help="derive the scenario from these rules")
    add_path(harden, "--envoy", metavar="FILE", help="the Envoy config to run and to patch")
    add_envoy_options(harden)
    harden.add_argument(
        "--max-failed-open",
        type=int,
        metavar="N",
        help="in one run (default: a hundredth of the current count, or else close to the fewest)",
    )
    harden.add_argument(
        "--max-false-rejections",
        type=int,
        metavar="N",
        help="valid requests rejected in one run (default: the current count)",
    )
    harden.add_argument(
        "--closed-route",
        action="append",
        default=[],
        metavar="PATH",
        help="a route that may fail closed on its own (default: those that look like a login)",
    )

    report = add_command("report", "report:run_report", "analyze a run again and render its report, offline")
    add_path(report, "run", metavar="RUN", help="a run directory")
    compare = add_command("compare", "compare:run_compare", "compare runs, or a run's variants")
    add_path(compare, "runs", nargs="+", metavar="RUN", help="run directories")
    add_path(compare, "--out", metavar="FILE", help="the output file (default: comparison.html)")

    ui = add_command("ui", "ui:run_ui", "open the live page")
    add_location(ui, provisions=True)
    ui.add_argument("--port", type=int, default=0, help="on loopback (default: any free one)")

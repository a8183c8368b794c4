"""The arguments of `ratelab run`."""

from ratelab.cli.parser.options import (
    AddCommand,
    add_envoy_options,
    add_header,
    add_location,
    add_output,
    add_path,
    add_scenario,
)


def add_commands(add_command: AddCommand) -> None:
    run = add_command(
        "run", "run:run_scenario", "build a lab, send traffic, inject faults and analyze what it admitted"
    )
    add_scenario(run)
    run.set_defaults(scenario=None)  # --rules and --target depend on whether one was named.
    add_location(run, provisions=True)
    add_output(run)
    run.add_argument("--workers", type=int, metavar="N", help="Locust workers (default: one on each load host)")
    add_path(run, "--rules", action="append", metavar="FILE", help="derive the scenario from these rules, as init does")
    add_path(run, "--envoy", metavar="FILE", help="with --rules: run this Envoy config or config dump")
    add_envoy_options(run)
    run.add_argument(
        "--dry-run", action="store_true", help="only show how the config is rewritten, or with --target the quota"
    )
    add_path(
        run,
        "--baseline",
        action="append",
        default=[],
        metavar="RUN",
        help="fail if worse than this run; repeat to measure the noise better",
    )
    run.add_argument(
        "--metrics-port",
        metavar="[ADDRESS:]PORT",
        help="serve Prometheus metrics during the run (default address: loopback)",
    )
    run.add_argument("--fail-fast", action="store_true", help="stop the load at the first certain violation")
    recorded = run.add_argument_group("your own locustfile, instead of the scenario's traffic")
    add_path(recorded, "--locustfile", metavar="FILE", help="run this locustfile against the lab's listeners")
    recorded.add_argument("--users", type=int, metavar="N", help="the number of its users (default: 1)")
    recorded.add_argument("--spawn-rate", type=float, metavar="N", help="users to start a second (default: all)")
    recorded.add_argument("--run-time", metavar="DURATION", help="how long it runs (default: traffic.duration)")
    recorded.add_argument(
        "--show-clients", action="store_true", help="store client values, not hashes; also for a replay"
    )
    target = run.add_argument_group("your own deployment, instead of a lab (consumes real quota)")
    target.add_argument("--target", action="append", metavar="URL", help="a listener to send to; repeat for each")
    target.add_argument("--admin", action="append", default=[], metavar="URL", help="an Envoy's admin address")
    add_header(target, "a header for every request, kept out of the run directory")
    target.add_argument("--allow-commands", action="store_true", help="run the commands of the scenario's faults")
    target.add_argument("--yes", action="store_true", help="do not prompt before sending beyond loopback")

"""The arguments of the commands that measure capacity."""

from argparse import ArgumentParser

from ratelab.cli.parser.options import AddCommand, add_location, add_output, add_path, add_scenario


def add_commands(add_command: AddCommand) -> None:
    capacity = add_command("capacity", "capacity:find_capacity", "find the highest rate at which the limit still holds")
    add_scenario(capacity, default="sustained")
    _add_search_options(capacity, default_p99="50ms")
    capacity.add_argument("--goal", metavar="RATE", help="extrapolate the replicas, shards and memory for this rate")

    bench = add_command("bench", "bench:run_bench", "load a limiter directly over gRPC, and verify its counts")
    add_path(bench, "--rules", action="append", required=True, metavar="FILE", help="the rules; repeat for each file")
    bench.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a lab setting, as in lab.redis.shards=3"
    )
    _add_search_options(bench, default_p99="20ms")
    bench.add_argument("--counters", type=int, default=10_000, metavar="N", help="distinct counters (default: 10000)")
    bench.add_argument("--compare", action="store_true", help="measure the bundled limiter and that of --ratelimit")
    target = bench.add_argument_group("your own limiter, instead of a lab (consumes real quota)")
    target.add_argument(
        "--limiter", action="append", default=[], metavar="HOST:PORT", help="its gRPC port; repeat for each replica"
    )
    target.add_argument("--dry-run", action="store_true", help="only show what the load would consume")
    target.add_argument("--yes", action="store_true", help="do not prompt before sending beyond loopback")


def _add_search_options(command: ArgumentParser, default_p99: str) -> None:
    add_location(command, provisions=True)
    add_output(command)
    command.add_argument("--workers", type=int, metavar="N", help="Locust workers")
    command.add_argument(
        "--p99", default=default_p99, metavar="TIME", help=f"the latency to stay under (default: {default_p99})"
    )
    command.add_argument("--max-rate", metavar="RATE", help="the highest rate to try (default: 1000000/s)")

"""The arguments of the commands that act on a lab that stays up."""

from ratelab.cli.parser.options import AddCommand, add_envoy_options, add_location, add_output, add_path, add_scenario
from ratelab.services import FAULT_TYPES


def add_commands(add_command: AddCommand) -> None:
    up = add_command("up", "lab:run_up", "build a lab and keep it")
    add_scenario(up)
    add_location(up, provisions=True)
    add_envoy_options(up, drops_filters=False)
    add_path(up, "--bundle", metavar="FILE", help="import the programs from this bundle, instead of downloading them")
    up.add_argument(
        "--serial",
        default="",
        metavar="N",
        help="change this number or percentage of hosts at a time; stop if a whole batch fails",
    )
    bundle = add_command("bundle", "bundle:run_bundle", "pack the programs into one file, for labs without a network")
    bundle.add_argument(
        "--platform", action="append", choices=["x86_64", "aarch64"], help="repeat for each (default: this machine's)"
    )
    add_path(bundle, "-o", "--out", required=True, metavar="FILE", help="the file to create")
    status = add_command("status", "status:run_status", "show each service, each limiter's state, and any drift")
    add_scenario(status, "the deployed one")
    status.set_defaults(scenario=None)
    add_location(status)
    logs = add_command("logs", "lab:run_logs", "show the services' last log lines")
    logs.add_argument("services", nargs="*", metavar="SERVICE", help="such as envoy-a or ratelimit (default: all)")
    logs.add_argument("-n", "--lines", type=int, default=20, metavar="N", help="for each service (default: 20)")
    steps = add_command("steps", "steps:run_steps", "run the eight steps on a lab that is up")
    steps.add_argument("--no-reset", action="store_true", help="keep the counters; with --verify, accept a second pass")
    steps.add_argument(
        "--verify", metavar="DIR", help="only grade the manually written files in DIR, which may be a glob"
    )
    fault = add_command("fault", "fault:run_fault", "inject or repair a fault")
    fault.add_argument("action", choices=[*FAULT_TYPES, "random", "repair"], help="the fault type, or repair")
    fault.add_argument(
        "target", nargs="?", metavar="SERVICE", help="such as redis, ratelimit (all), ratelimit-2, envoy-a or shard-2"
    )
    fault.add_argument(
        "--from", metavar="SERVICE", help="the other end of the links that partition cuts (default: all)"
    )
    fault.add_argument("--by", metavar="TIME", help="the latency that slow adds, such as 50ms")
    fault.add_argument("--jitter", metavar="TIME", help="how far that latency varies, up and down")
    fault.add_argument(
        "--share", metavar="PERCENT", help="of the requests that slow delays, or the slots that reshard moves"
    )
    fault.add_argument(
        "--every", metavar="TIME", help="the period of flap and reset, or the pause of a rolling restart"
    )
    fault.add_argument("--rolling", action="store_true", help="restart one replica after another")
    fault.add_argument("--for", metavar="TIME", help="wait this long, and then repair the fault")
    fault.add_argument("--count", metavar="N", help="the number of faults that random draws within --for")
    fault.add_argument("--seed", metavar="N", help="the seed of random (default: 0)")
    add_location(logs)
    add_location(steps)
    add_output(steps)
    add_location(fault)
    add_location(add_command("reset", "lab:run_reset", "clear the counters and buckets, and repair all faults"))
    add_location(add_command("down", "lab:run_down", "remove the lab"))

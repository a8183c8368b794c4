"""The controller of a run under plain `locust -f`. `ratelab.locust` starts it, with its settings as JSON."""

import json
import socket
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ratelab.cli import run_handler
from ratelab.cli.report import publish_result
from ratelab.cli.terminal import print_messages, stderr_console
from ratelab.errors import InputError, LabError
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.locustfile.channel import Channel
from ratelab.progress import ignore_progress
from ratelab.provision import lifecycle
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.flow import RunExecution, create_run_directory
from ratelab.runner.locustfile_load import LocustfileLoad
from ratelab.runner.plan import RunPlan
from ratelab.runner.target import Deployment
from ratelab.scenario.loading import load_scenario, parse_scenario

COMMAND = "locust -f {}"


def control_run(args: Namespace) -> int:
    """Without a scenario, on the lab that is up. With one, on Locust's host or else on a temporary lab."""
    LocustfileLoad.attached_channel = channel = Channel(socket.socket(fileno=args.descriptor))
    channel.connection.setblocking(True)  # gevent created it.
    overrides = ["variants=", "traffic.replay=", f"traffic.locustfile={json.dumps(args.locustfile)}"]
    overrides += [f"traffic.duration={args.seconds}s"] if args.seconds else []
    overrides += ["traffic.show_clients=true"] if args.show_clients else []
    origins = list(dict.fromkeys(f"{url.scheme}://{url.netloc}" for url in map(urlsplit, args.hosts)))
    command, output_directory = COMMAND.format(args.locustfile), Path(args.out) if args.out else None
    if not args.scenario:
        lab = _find_lab(origins)
        scenario = parse_scenario(lab.manifest.scenario, "the lab", [*overrides, "faults=", "activate=", "expect="])
        plan = RunPlan.build_for_lab(scenario, LabLocation(), command)
        path = create_run_directory(scenario.name, output_directory)
        run_on_lab(lab, plan.scenario, path, command, ignore_progress)
        return publish_result(path)
    scenario = load_scenario(args.scenario, overrides)
    if origins and scenario.faults:
        raise InputError(
            scenario.locate_setting("faults"), f"cannot be injected into {origins[0]}", "Remove the host to get a lab."
        )
    plan = (
        RunPlan.build_for_target(scenario, len(origins), {}, command)
        if origins
        else RunPlan.build_for_lab(scenario, LabLocation(), command)
    )
    print_messages(stderr_console, "note", plan.notes)
    execution = RunExecution(plan, output_directory)
    if origins:
        execution.run_on_target(Deployment.from_urls(origins, []), ignore_progress)
    else:
        execution.run_in_labs(LabLocation(), ignore_progress, stderr_console.print)
    if not execution.recorded_path or execution.failures:
        raise LabError("\n".join(execution.failures.values()))
    return publish_result(execution.recorded_path)


def _find_lab(origins: list[str]) -> Lab:
    with suppress(LabError):
        (lab,) = lifecycle.attach_labs(LabLocation()).labs
        if {origin.replace("//localhost", "//127.0.0.1") for origin in origins} <= set(lab.listeners):
            return lab
    cause = f"{origins[0]} is not a listener of a lab that is up" if origins else "no lab is up"
    raise InputError(
        "ratelab.locust", cause, "Run `ratelab up`, or name the rules and routes with --ratelab-scenario FILE."
    )


if __name__ == "__main__":
    sys.exit(run_handler(Namespace(handler="locust_controller:control_run", **json.loads(sys.argv[1]))))

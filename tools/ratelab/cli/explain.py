"""`ratelab explain`."""

import time
from argparse import Namespace

from ratelab.cli.arguments import parse_request
from ratelab.cli.terminal import stdout_console
from ratelab.envoy.capture import capture_stand_ins
from ratelab.envoy.explain import explain_class
from ratelab.scenario.loading import load_scenario


def explain_requests(args: Namespace) -> int:
    scenario = load_scenario(args.scenario, args.set)
    if args.path or args.header or args.method != "GET":
        scenario = scenario.replace_mix({"request": parse_request(args.header, args.method, args.path or "/")})
    scenario = scenario.replace_mix(
        {name: value.model_copy(update={"clients": 1}) for name, value in scenario.traffic.mix.items()}
    )
    capture = capture_stand_ins(scenario)
    for index, (name, traffic_class) in enumerate(scenario.traffic.mix.items()):
        if index:
            stdout_console.print()
        stdout_console.print(f"{name}: {', '.join(traffic_class.format_request())}", style="bold")
        for label, text in explain_class(scenario, capture, name, time.time()):
            stdout_console.print(f"  {label:<14} {text}")
    return 0

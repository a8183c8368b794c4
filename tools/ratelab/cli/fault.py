"""`ratelab fault`."""

from argparse import Namespace

from ratelab.cli.arguments import get_location
from ratelab.cli.lab import report_failures
from ratelab.cli.terminal import stderr_console, stdout_console
from ratelab.errors import InputError
from ratelab.lab import faults
from ratelab.lab.faults.execution import execute_fault, execute_schedule, needs_controller
from ratelab.lab.lab import Lab
from ratelab.provision import lifecycle
from ratelab.scenario.faults import Fault, parse_fault
from ratelab.scenario.random_faults import draw_schedule

_OPTION_KEYS = ("from", "by", "jitter", "share", "every", "rolling", "for", "count", "seed")


def run_fault(args: Namespace) -> int:
    fault = _parse_arguments(args)
    with lifecycle.attach_labs(get_location(args)) as fleet:

        def change_lab(lab: Lab) -> str:
            if not fault:
                faults.repair_fault(lab, args.target)
            elif fault.random:
                schedule = list(draw_schedule(lab.scenario.lab, fault.random, 0, fault.end, "--for"))
                execute_schedule(
                    lab, schedule, fleet.stopping, lambda label: stdout_console.print(f"{lab.name}: {label}")
                )
                return "the schedule is complete"
            elif needs_controller(fault):
                execute_fault(lab, fault, fleet.stopping)
            else:
                faults.inject_fault(lab, fault)
            return ", ".join(
                f"{service.name} is {lab.get_state(service)}" for service in lab.resolve_target(args.target)
            )

        if fault and fault.action == "flap" and not fault.duration:
            stderr_console.print(f"{fault.target} flaps until you press Ctrl-C.")
        for name, states in fleet.run_on_labs(change_lab).items():
            stdout_console.print(f"{name}: {states}")
    return report_failures(fleet.failures)


def _parse_arguments(args: Namespace) -> Fault | None:
    """None is a repair."""
    options = {key: value for key in _OPTION_KEYS if (value := vars(args)[key])}
    location = f"ratelab fault {args.action}"
    if (args.action == "random") == bool(args.target):
        raise InputError(location, "takes no SERVICE" if args.target else "needs a SERVICE, such as redis")
    if args.action == "repair":
        for key in options:
            raise InputError(f"--{key}", "does not apply to repair, which undoes every fault of the service")
        return None
    if args.action != "random":
        return parse_fault({args.action: args.target} | options, location)
    if not {"count", "for"} <= options.keys():
        raise InputError(location, "needs --count and --for", "Write it as --count 10 --seed 7 --for 60s")
    return parse_fault(
        {"random": {key: options.pop(key) for key in ("count", "seed") if key in options}} | options, location
    )

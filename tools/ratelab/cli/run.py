"""`ratelab run`."""

import json
import shlex
from argparse import Namespace

from ratelab.api import load_setup
from ratelab.cli import arm_interrupts
from ratelab.cli.arguments import format_command, get_location, get_overrides, parse_request
from ratelab.cli.init import print_findings
from ratelab.cli.lab import report_failures, show_host_progress
from ratelab.cli.metrics import expose_metrics
from ratelab.cli.target import confirm_target_run
from ratelab.cli.terminal import print_messages, stderr_console
from ratelab.envoy.proxy import format_diff, list_changes
from ratelab.envoy.review import lint_scenarios
from ratelab.errors import InputError
from ratelab.rules.findings import summarize_findings
from ratelab.runner.flow import RunExecution
from ratelab.runner.observer import LiveOptions
from ratelab.runner.plan import RunPlan
from ratelab.runner.target import Deployment


def run_scenario(args: Namespace) -> int:
    _validate_flags(args)
    deployment = Deployment.from_urls(args.target, args.admin) if args.target else None
    plan = _build_plan(args, deployment)
    if args.dry_run and not deployment:
        return _print_rewrite(plan)
    live = LiveOptions(stderr_console.print, args.fail_fast, exports_metrics=bool(args.metrics_port))
    execution = RunExecution(plan, args.out, live, args.baseline)
    if deployment and not confirm_target_run(deployment, plan.scenario, args):
        return 0
    try:
        with expose_metrics(args.metrics_port, live), show_host_progress() as progress:
            if deployment:
                execution.run_on_target(deployment, progress)
            else:
                execution.run_in_labs(get_location(args), progress, stderr_console.print)
    except KeyboardInterrupt:
        if not execution.recorded_path:
            raise
        stderr_console.print("Interrupted. Analyzing what was recorded.")
        return _report_execution(execution)
    exit_code = _report_execution(execution)
    if exit_code == 1 and execution.recorded_path and any(fault.random for fault in plan.scenario.faults):
        from ratelab.cli.shrinking import shrink_failed_run

        shrink_failed_run(plan, get_location(args), execution.recorded_path)
    return exit_code


def _validate_flags(args: Namespace) -> None:
    target_flags = {"--admin": args.admin, "-H": args.header, "--yes": args.yes}
    target_flags["--allow-commands"] = args.allow_commands
    lab_flags = {"-i": args.inventory, "--ratelimit": args.ratelimit, "--": args.ansible}
    for flag in (flag for flag, value in (lab_flags if args.target else target_flags).items() if value):
        if args.target:
            raise InputError(flag, "is for building a lab, and --target builds none", "Remove one of the two.")
        raise InputError(flag, "needs --target", "Name each listener of your deployment with --target URL.")


def _list_traffic_overrides(args: Namespace) -> list[str]:
    """The default scenario's faults belong to its own traffic."""
    settings = {
        "locustfile": args.locustfile and json.dumps(str(args.locustfile)),
        "users": args.users,
        "spawn_rate": args.spawn_rate and f"{args.spawn_rate:f}/s",
        "duration": args.run_time and (f"{args.run_time}s" if args.run_time.isdecimal() else args.run_time),
        "show_clients": "true" if args.show_clients else None,
    }
    removals = ["faults="] if args.locustfile and not args.scenario else []
    return [*removals, *(f"traffic.{key}={value}" for key, value in settings.items() if value is not None)]


def _build_plan(args: Namespace, deployment: Deployment | None) -> RunPlan:
    is_derived = args.rules or args.envoy
    scenario = load_setup(
        args.scenario,
        rules=args.rules or (),
        envoy=args.envoy,
        overrides=[*_list_traffic_overrides(args), *get_overrides(args)],
        drop_filters=args.drop_filter,
        is_lab=not deployment,
        on_derived=print_findings,
    )
    live_flags = {"--target": deployment, "--fail-fast": args.fail_fast, "--metrics-port": args.metrics_port}
    for flag in (flag for flag, value in live_flags.items() if value and scenario.traffic.locustfile):
        raise InputError(flag, "needs the requests in advance, and a locustfile chooses them as it runs", "Remove it.")
    command = format_command(args, "run")
    if deployment:
        headers = {name: str(value) for name, value in parse_request(args.header).headers.items()}
        plan = RunPlan.build_for_target(scenario, len(deployment.listeners), headers, command)
        if args.rules and not args.envoy:
            plan.notes.append("The routes and headers are generated. To use your deployment's, add --envoy FILE.")
    else:
        plan = RunPlan.build_for_lab(scenario, get_location(args), command)
    print_messages(stderr_console, "warning", [] if is_derived else summarize_findings(lint_scenarios(*plan.scenarios)))
    print_messages(stderr_console, "note", plan.notes)
    return plan


def _print_rewrite(plan: RunPlan) -> int:
    scenario = plan.scenarios[0]
    if not scenario.envoy:
        raise InputError("--dry-run", "needs an Envoy config to rewrite, or --target", "Add --envoy FILE.")
    print("\n".join(format_diff(scenario)))
    print_messages(stderr_console, "change", list_changes(scenario))
    return 0


def _report_execution(execution: RunExecution) -> int:
    if not (path := execution.recorded_path):
        return report_failures(execution.failures)
    try:
        arm_interrupts()
        from ratelab.cli.report import publish_result  # Importing the analysis earlier would delay the start.

        exit_code = publish_result(path)
    except KeyboardInterrupt:
        command = shlex.join(["ratelab", "report", str(path)])
        raise KeyboardInterrupt(f"interrupted after the run was recorded. For its verdict, run: {command}") from None
    return report_failures(execution.failures) or exit_code

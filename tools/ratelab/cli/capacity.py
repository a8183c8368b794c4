"""`ratelab capacity`."""

from argparse import Namespace

from pydantic import TypeAdapter, ValidationError
from rich.filesize import decimal
from rich.table import Table

from ratelab.cli.arguments import format_command, get_location, get_overrides, parse_seconds
from ratelab.cli.lab import show_host_progress
from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.errors import InputError
from ratelab.formatting import format_count
from ratelab.runner.capacity import (
    IGNORED_KEYS,
    LOAD_GENERATOR,
    MAX_RATE,
    MIN_RATE,
    Capacity,
    CapacityOptions,
    measure_capacity,
)
from ratelab.runner.sizing import TARGET_UTILIZATION, Sizing
from ratelab.scenario.loading import load_scenario
from ratelab.scenario.units import Rate, describe_validation_error


def find_capacity(args: Namespace) -> int:
    goal, command = args.goal and _parse_rate("--goal", args.goal), format_command(args, "capacity")
    options = CapacityOptions(parse_seconds("--p99", args.p99), parse_max_rate(args.max_rate), goal)
    scenario = load_scenario(args.scenario, get_overrides(args))
    print_messages(stderr_console, "note", [f"Each trial is a constant load, so it ignores {', '.join(IGNORED_KEYS)}."])
    with show_host_progress() as progress:
        capacity, path = measure_capacity(scenario, get_location(args), options, args.out, command, progress)
    stdout_console.print(_build_trial_table(capacity), soft_wrap=False)
    stdout_console.print(f"\n{_format_conclusion(capacity, args.p99)}")
    if capacity.sizing:
        stdout_console.print(f"\n{_format_sizing(capacity.sizing, scenario.lab.store == 'redis')}\n")
    stdout_console.print(f"Each trial is a run directory in {path}")
    return 0 if capacity.rate else 1


def parse_max_rate(text: str | None) -> int:
    if text is None:
        return MAX_RATE
    if not MIN_RATE <= (rate := round(_parse_rate("--max-rate", text))) <= MAX_RATE:
        raise InputError("--max-rate", f"is {text}; expected {MIN_RATE}/s to {MAX_RATE:,}/s")
    return rate


def _parse_rate(flag: str, text: str) -> float:
    try:
        return TypeAdapter(Rate).validate_python(text)
    except ValidationError as error:
        raise InputError(flag, describe_validation_error(error.errors()[0])) from None


def _format_sizing(sizing: Sizing, uses_redis: bool) -> str:
    cost = sizing.measured
    lines = [
        f"For {sizing.goal:,.0f}/s (an extrapolation from {cost.rate:,}/s, with cores {TARGET_UTILIZATION:.0%} busy):",
        f"  {format_count(sizing.replicas, 'limiter replica')} of one core"
        f" ({cost.limiter_cpu * 1e6:,.0f} µs for a request), plus spares for failures",
    ]
    if uses_redis:
        lines.append(f"  {format_count(sizing.shards, 'Redis shard')} ({cost.redis_cpu * 1e6:,.0f} µs for a request)")
    if sizing.memory_bytes is not None:
        keys = f"{format_count(sizing.key_count, 'key')} of {cost.bytes_per_key:,.0f} bytes"
        lines.append(
            f"  {decimal(sizing.memory_bytes)} of Redis memory for counters ({keys}, for the scenario's clients)"
        )
    if sizing.hot_counter:
        lines.append(f"One counter of {sizing.hot_counter} would overload its shard, and more shards cannot split it.")
    return "\n".join(lines)


def _build_trial_table(capacity: Capacity) -> Table:
    table = Table("Rate", "p99", "Busiest, in cores", "", box=None, pad_edge=False)
    table.columns[0].justify = table.columns[1].justify = "right"
    for trial in capacity.trials:
        busiest = sorted(trial.cores, key=lambda process: -trial.cores[process])[:2]
        usage = ", ".join(f"{process} {trial.cores[process]:.2f}" for process in busiest)
        latency = "" if trial.p99 is None else f"{trial.p99 * 1000:,.1f} ms"
        table.add_row(f"{trial.rate:,}/s", latency, usage, trial.flaw or "passed")
    return table


def _format_conclusion(capacity: Capacity, max_p99: str) -> str:
    lines = [
        f"With the {capacity.engine} engine, the limit holds up to {capacity.rate:,}/s, with p99 under {max_p99}."
        if capacity.rate
        else f"The limit did not hold even at {MIN_RATE}/s."
    ]
    if failed_trials := [trial for trial in capacity.trials if trial.flaw]:
        lines.append(f"At {failed_trials[0].rate:,}/s, {failed_trials[0].flaw}.")
        if saturated := next((trial for trial in failed_trials if trial.exhausted), None):
            lines.append(f"CPU saturated at {saturated.rate:,}/s: {saturated.exhausted}.")
            if LOAD_GENERATOR in str(saturated.exhausted):
                lines.append("The stack may handle more. Add --workers, or run the load on separate hosts.")
        else:
            lines.append("No process of the lab saturated its CPU. Look for other work on its hosts, or for latency.")
    else:
        lines.append("No trial failed, so the stack may handle more than --max-rate.")
    return "\n".join(lines)

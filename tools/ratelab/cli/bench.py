"""`ratelab bench`."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from pydantic import TypeAdapter
from rich.table import Table

from ratelab.cli.arguments import get_location, get_overrides, parse_seconds
from ratelab.cli.capacity import parse_max_rate
from ratelab.cli.lab import show_host_progress
from ratelab.cli.target import confirm_remote_load
from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.errors import InputError
from ratelab.formatting import format_count
from ratelab.load.plan import validate_listener_url
from ratelab.runner import bench
from ratelab.runner.bench import Bench, BenchOptions, BenchTrial
from ratelab.runner.bench_requests import MAX_CLASSES, BenchClass, build_bench_classes
from ratelab.runner.flow import create_run_directory, require_empty_directory
from ratelab.runner.target import Deployment
from ratelab.scenario.candidate import read_candidate
from ratelab.scenario.engine import validate_scenario

MAX_COUNTERS = 1_000_000


def run_bench(args: Namespace) -> int:
    _validate_flags(args)
    options = BenchOptions(parse_seconds("--p99", args.p99), parse_max_rate(args.max_rate), args.counters, args.workers)
    scenario = bench.build_bench_scenario(read_candidate(args.rules).rules, get_overrides(args))
    classes, location = build_bench_classes(scenario.ruleset, args.counters), get_location(args)
    if len(classes) == MAX_CLASSES:
        print_messages(stderr_console, "note", [f"Only the first {MAX_CLASSES:,} rules get requests."])
    require_empty_directory(args.out)
    urls = [_parse_limiter_url(address) for address in args.limiter]
    if not urls:
        validate_scenario(scenario, location.engine, is_local=not location.inventory)
    elif not _confirm_load(urls, classes, options, args):
        return 0
    with show_host_progress() as progress:
        if urls:
            results = [bench.bench_limiters(scenario.ruleset, urls, options, partial(progress, "limiter"))]
        else:
            locations = [replace(location, ratelimit=None), location] if args.compare else [location]
            results = [bench.bench_lab(scenario, engine_location, options, progress) for engine_location in locations]
    path = create_run_directory("bench", args.out) / "bench.json"
    path.write_bytes(TypeAdapter(list[Bench]).dump_json(results, indent=2) + b"\n")
    for result in results:
        stdout_console.print(_build_curve_table(result), "", soft_wrap=False)
    stdout_console.print(_build_summary_table(results, args.p99), soft_wrap=False)
    stdout_console.print(
        *("\n" + note for result in results for note in _list_notes(result)), f"\nResult: {path}", sep=""
    )
    return 0 if all(result.rate and not _list_miscounts(result) for result in results) else 1


def _validate_flags(args: Namespace) -> None:
    lab_flags = {"-i": args.inventory, "--ratelimit": args.ratelimit, "--compare": args.compare, "--set": args.set}
    limiter_flags = {"--dry-run": args.dry_run, "--yes": args.yes}
    for flag in (flag for flag, value in (lab_flags if args.limiter else limiter_flags).items() if value):
        cause = "is for building a lab, and --limiter builds none" if args.limiter else "needs --limiter"
        raise InputError(flag, cause, "Remove it.")
    if args.compare and not args.ratelimit:
        raise InputError("--compare", "needs the second engine", "Name envoyproxy/ratelimit with --ratelimit BINARY.")
    if not 1 <= args.counters <= MAX_COUNTERS:
        raise InputError("--counters", f"is {args.counters:,}; expected 1 to {MAX_COUNTERS:,}")


def _parse_limiter_url(address: str) -> str:
    try:
        if urlsplit(url := validate_listener_url(address if "://" in address else f"http://{address}")).port:
            return url
    except InputError:
        pass
    raise InputError("--limiter", "is not HOST:PORT", "Name the gRPC port, or https://HOST:PORT for TLS.")


def _confirm_load(urls: list[str], classes: list[BenchClass], options: BenchOptions, args: Namespace) -> bool:
    counters = format_count(sum(item.counter_count for item in classes if item.is_exclusive), "new counter")
    stdout_console.print(
        f"Trials of {bench.TRIAL_SECONDS} s load {', '.join(urls)} until it is too slow, at up to"
        f" {options.max_rate:,}/s (--max-rate). Each trial creates up to {counters}."
    )
    for item in classes:
        if not item.is_exclusive:
            stdout_console.print(f"They consume the real quota of {item.rule.label}: {item.rule.windows[0]}.")
    if args.dry_run:
        stdout_console.print("Nothing was sent.")
        return False
    confirm_remote_load(Deployment.from_urls(urls, []).remote_listeners, args.yes)
    return True


def _build_curve_table(result: Bench) -> Table:
    percentiles = "p50", "p90", "p99", "p99.9"
    headers = *(f"{name}\nms" for name in percentiles), "Round trip\nµs", "Limiter\nCPU, µs", "Redis\nCPU, µs"
    table = Table("Rate", *headers, "", title=result.engine, title_justify="left", box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "right"
    for trial in result.trials:
        latencies = (f"{trial.latency[name] * 1000:,.1f}" if trial.latency else "" for name in percentiles)
        times = trial.round_trip, trial.limiter_cpu, trial.redis_cpu
        microseconds = ("" if seconds is None else f"{seconds * 1e6:,.0f}" for seconds in times)
        table.add_row(f"{trial.rate:,}/s", *latencies, *microseconds, "failed" if trial.failure else "passed")
    return table


def _build_summary_table(results: list[Bench], max_p99: str) -> Table:
    table = Table("", *(result.engine for result in results), box=None, pad_edge=False)
    rows: dict[str, Callable[[BenchTrial], str]] = {
        f"Highest rate with p99 under {max_p99}": lambda trial: f"{trial.rate:,}/s",
        "Limiter CPU for a decision": lambda trial: _format_microseconds(trial.limiter_cpu),
        "Redis CPU for a decision": lambda trial: _format_microseconds(trial.redis_cpu),
    }
    cells = {
        label: [format_cell(result.best_trial) if result.best_trial else "none" for result in results]
        for label, format_cell in rows.items()
    }
    sizes = (result.bytes_per_counter for result in results)
    cells["Redis memory for a counter"] = [f"{size:,.0f} bytes" if size else "" for size in sizes]
    cells["Counts"] = list(map(_describe_counts, results))
    for label, row in cells.items():
        if any(row):
            table.add_row(label, *row)
    return table


def _describe_counts(result: Bench) -> str:
    if _list_miscounts(result):
        return "WRONG"
    count = sum(trial.decisions for trial in result.trials)
    return f"{count:,} verified" if count else "no decision"


def _list_miscounts(result: Bench) -> list[str]:
    return [f"At {trial.rate:,}/s, {miscount}." for trial in result.trials for miscount in trial.miscounts]


def _list_notes(result: Bench) -> list[str]:
    notes, failed_trial = _list_miscounts(result)[:5], next((trial for trial in result.trials if trial.failure), None)
    if not failed_trial:
        notes.append("No trial failed, so the limiter may handle more than --max-rate.")
    elif not failed_trial.miscounts:
        notes.append(f"At {failed_trial.rate:,}/s, {failed_trial.failure}.")
    if failed_trial and failed_trial.is_generator_saturated:
        notes.append("The load generator saturated its CPU, so the limiter may handle more. Add --workers.")
    return [f"{result.engine}: {note}" for note in notes]


def _format_microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.1f} µs"

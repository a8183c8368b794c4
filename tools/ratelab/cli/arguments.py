"""Converts the arguments that several commands share."""

import shlex
from argparse import Namespace
from collections.abc import Iterable

from pydantic import ValidationError

from ratelab.errors import InputError
from ratelab.lab.location import LabLocation
from ratelab.rules.duration import parse_duration
from ratelab.scenario.traffic import TrafficClass
from ratelab.scenario.units import describe_validation_error

_RECORDED_FLAGS = (
    "--rules",
    "--envoy",
    "--envoy-binary",
    "--drop-filter",
    "--set",
    "--workers",
    "--locustfile",
    "--users",
    "--spawn-rate",
    "--run-time",
    "--p99",
    "--goal",
    "--max-rate",
    "-i",
    "--ratelimit",
    "--target",
    "--admin",
)


def get_location(args: Namespace) -> LabLocation:
    return LabLocation(args.inventory, args.ansible, args.ratelimit)


def get_overrides(args: Namespace) -> list[str]:
    return args.set if args.workers is None else [*args.set, f"traffic.workers={args.workers}"]


def parse_seconds(flag: str, value: str) -> float:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise InputError(flag, str(error)) from None


def format_command(args: Namespace, command: str) -> str:
    """The command line that repeats a run. It omits Ansible's arguments, which may contain a password."""
    argv = ["ratelab", command, *filter(None, [args.scenario])]
    for flag in _RECORDED_FLAGS:
        option = vars(args).get("inventory" if flag == "-i" else flag.removeprefix("--").replace("-", "_"))
        for value in filter(None, option if isinstance(option, list) else [option]):
            argv += flag, str(value)
    return shlex.join(argv)


def parse_request(header_lines: Iterable[str], method: str = "GET", path: str = "/") -> TrafficClass:
    """From `-H`, `--method` and `--path`. No error repeats a header's value, which may be a secret."""
    headers: dict[str, str] = {}
    for name, separator, value in (line.partition(":") for line in header_lines):
        if not separator or " " in name.strip():
            fix = "Write it as -H 'x-plan: free', and the host as -H 'Host: a.b'."
            raise InputError("-H", "is not NAME: VALUE", fix)
        if headers.setdefault(name.strip().lower(), value) != value:
            raise InputError("-H", f"{name} has two values", "Give it once.")
    try:
        return TrafficClass.model_validate({"method": method, "path": path, "headers": headers})
    except ValidationError as error:
        detail = error.errors()[0]
        flag = "-H" if detail["loc"][0] == "headers" else f"--{detail['loc'][0]}"
        raise InputError(flag, describe_validation_error(detail)) from None

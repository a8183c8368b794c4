"""`ratelab bundle`."""

from argparse import Namespace

from ratelab.cli.lab import show_host_progress
from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.errors import LabError
from ratelab.provision.archives import hash_file
from ratelab.provision.artifacts import CONTROLLER_MACHINE
from ratelab.provision.bundle import write_bundle


def run_bundle(args: Namespace) -> int:
    machines = dict.fromkeys(args.platform or [CONTROLLER_MACHINE])
    with show_host_progress() as progress:
        errors = write_bundle(machines, args.out, progress)
    stdout_console.print(f"{hash_file(args.out)}  {args.out}")  # The format of sha256sum.
    stderr_console.print(f"Wrote {args.out.stat().st_size / 1e6:.0f} MB for {' and '.join(machines)}.")
    print_messages(stderr_console, "error", [f"the bundle lacks {error}" for error in errors])
    return LabError.exit_code if errors else 0

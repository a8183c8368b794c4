"""`python -m ratelab.echo`."""

import argparse
import math
import sys

import uvloop

from ratelab.echo.server import run_server


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ratelab.echo", description="The echo API.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8092)
    parser.add_argument("--capacity", type=float, metavar="PER_SECOND", help="serve at this rate; the rest queue")
    args = parser.parse_args()
    if args.capacity is not None and not 0 < args.capacity < math.inf:
        parser.error(f"--capacity is {args.capacity}; expected a finite number above 0")
    try:
        uvloop.run(run_server(args.host, args.port, args.capacity))
    except OSError as error:
        sys.exit(f"echo cannot listen on {args.host}:{args.port}: {error.strerror}")


if __name__ == "__main__":
    main()

"""Parses the arguments, calls the command's handler, and maps errors to exit codes."""

import gc
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from ratelab.cli.parser import parse_arguments
from ratelab.errors import LabError, RatelabError
from ratelab.formatting import sanitize_text

INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    return run_handler(parse_arguments(list(sys.argv[1:] if argv is None else argv)))


def run_handler(args: Namespace) -> int:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode a user's text.
    arm_interrupts()
    gc.set_threshold(100_000)  # Otherwise the collector takes a third of the time of parsing a large file.
    module, _, handler = args.handler.partition(":")
    try:
        if binary := vars(args).get("envoy_binary"):
            from ratelab.envoy.binary import select_custom_envoy

            select_custom_envoy(binary)
        # A late import keeps the start fast: most commands need a small part of the package.
        exit_code = int(getattr(import_module(f"ratelab.cli.{module}"), handler)(args))
        sys.stdout.flush()
        return exit_code
    except RatelabError as error:
        return _report_error(str(error), error.exit_code)
    except KeyboardInterrupt as interrupt:
        return _report_error(str(interrupt) or "interrupted", INTERRUPTED)
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except Exception as error:
        return _report_error(sanitize_text(_describe_error(error)), LabError.exit_code)


def arm_interrupts() -> None:
    """The next termination signal raises KeyboardInterrupt. Later ones are ignored, so that cleanup can finish."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signals.append(signal.SIGHUP)

    def raise_interrupt(*_: object) -> None:
        for number in signals:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in signals:
        signal.signal(number, raise_interrupt)


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    from traceback import extract_tb

    frame = extract_tb(error.__traceback__)[-1]
    return f"unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"


def _report_error(message: str, exit_code: int) -> int:
    try:
        print(f"ratelab: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    except OSError:
        _discard_output()
    return exit_code


def _discard_output() -> None:
    """A failed flush at exit would replace the exit code."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

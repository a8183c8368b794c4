"""`ratelab ui`."""

from argparse import Namespace
from contextlib import ExitStack, suppress

from ratelab.cli.arguments import get_location
from ratelab.cli.lab import show_host_progress
from ratelab.cli.terminal import stderr_console, stdout_console
from ratelab.ui.controller import Controller
from ratelab.ui.server import open_listener, serve_page
from ratelab.ui.session import open_lab_session


def run_ui(args: Namespace) -> int:
    with open_listener(args.port) as listener, ExitStack() as cleanup:
        with show_host_progress() as progress:
            controller = Controller(cleanup.enter_context(open_lab_session(get_location(args), progress)))
        with serve_page(controller, listener) as url, suppress(KeyboardInterrupt):
            stdout_console.print(f"The live page is at {url}")
            stderr_console.print("Keep that URL private: it can stop the lab's services. Ctrl-C closes the page.")
            controller.process_commands()
        stderr_console.print("Restoring the lab." if args.inventory else "Removing the lab.")
    return 0

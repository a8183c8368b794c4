"""`ratelab-limiter`: a rate limit service for Envoy. Configured by envoyproxy/ratelimit's environment variables."""

import argparse
import errno
import logging
import os
import socket
import sys
from pathlib import Path

from ratelab.errors import InputError, RatelabError
from ratelab.limiter import logs
from ratelab.limiter.environment import Address, EnvironmentReader
from ratelab.limiter.rule_loader import RuleLoader, load_required_rules
from ratelab.limiter.settings import RuleSettings, Settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="ratelab-limiter", description=__doc__)
    parser.add_argument(
        "--check", nargs="+", type=Path, metavar="PATH", help="validate rule files or directories, and exit"
    )
    parser.add_argument("--version", action="store_true", help="print the version, and exit")
    arguments = parser.parse_args()
    try:
        if arguments.version:
            from importlib.metadata import version  # slow to import, and not needed to serve

            print(f"{parser.prog} {version('ratelab')}")
        elif arguments.check:
            ruleset = load_required_rules(arguments.check, RuleSettings(EnvironmentReader(os.environ)))
            print(f"Valid. Rules: {len(ruleset.rules)}. Digest: {ruleset.digest}")
        else:
            _start_server(Settings(os.environ))
    except RatelabError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(error.exit_code)  # does not wait for the server's threads


def _start_server(settings: Settings) -> None:
    logs.configure_logging(settings.log_level, settings.log_json)
    for name in settings.ignored:
        logging.log(max(logging.WARNING, settings.log_level), "%s has no effect on this limiter", name)
    rule_loader = RuleLoader(settings.rules)
    listeners = {name: _open_listener(name, address) for name, address in settings.listeners.items()}
    # Imported last: during this slow import, connections wait in the listen backlog instead of being refused.
    from ratelab.limiter import server

    server.run_server(settings, rule_loader, listeners)


def _open_listener(name: str, address: Address) -> socket.socket:
    try:
        if isinstance(address, str):
            _remove_stale_socket(Path(address))
            return socket.create_server(address, family=socket.AF_UNIX, backlog=1024)
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        fix = "Choose another address, or free this one."
        raise InputError(name, f"cannot listen: {error.strerror}", fix) from None


def _remove_stale_socket(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as client:
        if path.is_socket() and client.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


if __name__ == "__main__":
    main()

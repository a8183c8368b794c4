"""The echo API, on a free loopback port."""

import sys
import time
from contextlib import contextmanager

import psutil
import requests

from ratelab.echo import ARRIVALS_PATH


@contextmanager
def start_echo(*options):
    """Yield its URL."""
    with psutil.Popen([sys.executable, "-m", "ratelab.echo", "--port", "0", *options]) as process:
        try:
            while not (
                listening := [connection for connection in process.net_connections() if connection.status == "LISTEN"]
            ):
                assert process.poll() is None
                time.sleep(0.02)
            yield f"http://127.0.0.1:{listening[0].laddr.port}"
        finally:
            process.terminate()


def get_echo_stats(url):
    return requests.get(url + ARRIVALS_PATH, timeout=30).json()

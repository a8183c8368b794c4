"""Support for plain `locust -f`: the `--listeners` option, and a base user for which a 429 is not a failure."""

from argparse import ArgumentParser, ArgumentTypeError
from http import HTTPStatus
from itertools import count
from typing import Any

from locust import HttpUser, constant_throughput, events
from locust.env import Environment

from ratelab.errors import InputError
from ratelab.load.plan import validate_listener_url

LAB_LISTENERS = "http://127.0.0.1:10083,http://127.0.0.1:10084"


def _add_listeners_option(parser: ArgumentParser, **_: object) -> None:
    description = f"Comma-separated URLs. Defaults to --host, or else {LAB_LISTENERS}"
    parser.add_argument("--listeners", type=_validate_urls, default="", metavar="URLS", help=description)


events.init_command_line_parser.add_listener(_add_listeners_option)  # type: ignore[no-untyped-call]


def _parse_urls(text: str) -> list[str]:
    return [validate_listener_url(url) for url in text.replace(",", " ").split()]


def _validate_urls(text: str) -> str:
    try:
        return ",".join(_parse_urls(text))
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


def get_listeners(environment: Environment) -> list[str]:
    return _parse_urls(getattr(environment.parsed_options, "listeners", "") or environment.host or LAB_LISTENERS)


def is_failure(status: int) -> bool:
    """A 429 is the expected result of a limit."""
    return status == 0 or (status >= HTTPStatus.BAD_REQUEST and status != HTTPStatus.TOO_MANY_REQUESTS)


def format_entry_name(name: str, status: int) -> str:
    """Each status has its own line in the statistics, because fast rejections would lower the percentiles."""
    return f"{name} ({status or 'no response'})"


class ListenerUser(HttpUser):
    """Sends ten requests per second, round-robin over the listeners."""

    abstract = True
    wait_time = constant_throughput(10)

    def __init__(self, environment: Environment) -> None:
        self.listeners = get_listeners(environment)
        self.host = self.listeners[0]
        self.request_numbers = count()
        super().__init__(environment)  # type: ignore[no-untyped-call]

    def send(self, name: str, path: str = "/", method: str = "GET", **options: Any) -> None:
        """Send one request, and count it under `name`. The options are those of the requests library."""
        url = self.listeners[next(self.request_numbers) % len(self.listeners)] + path
        options = {"timeout": 5, "allow_redirects": False} | options
        with self.client.request(method, url, catch_response=True, **options) as response:
            response.request_meta["name"] = format_entry_name(name, response.status_code)
            if not is_failure(response.status_code):
                response.success()

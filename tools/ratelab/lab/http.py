"""The controller's HTTP client. It ignores the proxy settings of the environment, and follows no redirect."""

from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def send_request(method: str, url: str, timeout: float, **options: Any) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=timeout, allow_redirects=False, **options)


def fetch_url(url: str, timeout: float) -> requests.Response:
    """Send a GET request. An error status raises `requests.HTTPError`."""
    response = send_request("GET", url, timeout)
    response.raise_for_status()
    return response


def fetch_metrics(base_url: str, timeout: float) -> list[Sample]:
    """Scrape `/metrics`. The parser appends `_total` to the name of a counter that lacks it."""
    families = text_string_to_metric_families(fetch_url(f"{base_url}/metrics", timeout).text)
    return [sample for family in families for sample in family.samples]

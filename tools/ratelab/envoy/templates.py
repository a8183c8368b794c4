"""Describes all clients of a class by a few captured requests with placeholders, if a sample of clients confirms it."""

import math
import re
from ipaddress import IPv4Address, ip_network
from random import Random

from ratelab.envoy.trace import CapturedRequest
from ratelab.load.request import CHOICE_PLACEHOLDER, FIRST_ADDRESS, expand_placeholders, get_client_address
from ratelab.scenario.traffic import TrafficClass

MAX_ENUMERATED_CLIENTS = 256
"""Up to this many clients are all captured."""
RANDOM_SAMPLE_SIZE = 400
MAX_PERIOD = 200
_NETWORK_PLACEHOLDER = re.compile(r"\{network/(\d+)\}")


def expand_template(template: CapturedRequest, client: int) -> CapturedRequest:
    def expand_value(_: str, value: str) -> str:
        if "{network/" in value:
            value = _NETWORK_PLACEHOLDER.sub(lambda match: _format_network(client, int(match[1])), value)
        return expand_placeholders(value, client) if "{" in value else value

    return template.map_values(expand_value)


def get_period(traffic_class: TrafficClass) -> int:
    """After how many clients the `{choice}` placeholders repeat."""
    return math.lcm(
        *(choices.count("|") + 1 for choices in CHOICE_PLACEHOLDER.findall(traffic_class.model_dump_json()))
    )


def choose_sample(traffic_class: TrafficClass, config_text: str) -> list[int]:
    """The first and last clients, random ones, and each whose number or address the config could single out."""
    count, period = traffic_class.clients, get_period(traffic_class)
    if count <= MAX_ENUMERATED_CLIENTS or period > MAX_PERIOD:
        return list(range(count))
    clients = {
        *range(max(period, 12)),
        *range(count - period, count),
        *Random(0).choices(range(count), k=RANDOM_SAMPLE_SIZE),
    }
    for digits in {"1", *re.findall(r"\d{1,6}", config_text)}:
        for length in range(len(str(count)) - len(digits) + 1):
            clients.update(map(int, (digits + "0" * length, "1" * length + digits, digits + "9" * length)))
    for address in re.findall(r"100(?:\.(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}", config_text):
        clients.update(int(IPv4Address(address)) - FIRST_ADDRESS + offset for offset in (-1, 0, 1))
    return sorted(client for client in clients if 0 <= client < count)


def infer_templates(traffic_class: TrafficClass, sample: dict[int, CapturedRequest]) -> list[CapturedRequest] | None:
    """One for each step of the period, each from one client. None unless they reproduce every request of the sample."""
    period = get_period(traffic_class)
    sources = {client % period: client for client in sample}
    templates = [_generalize_request(sample[sources[step]], sources[step]) for step in range(period)]
    is_confirmed = all(
        expand_template(templates[client % period], client) == request for client, request in sample.items()
    )
    return templates if is_confirmed else None


def _generalize_request(request: CapturedRequest, client: int) -> CapturedRequest:
    def generalize_value(_: str, value: str) -> str:
        if (
            (length := value.rpartition("/")[2]).isdecimal()
            and int(length) <= 32
            and value == _format_network(client, int(length))
        ):
            return f"{{network/{length}}}"
        return value.replace(get_client_address(client), "{address}").replace(str(client), "{client}")

    return request.map_values(generalize_value)


def _format_network(client: int, prefix_length: int) -> str:
    return str(ip_network((FIRST_ADDRESS + client, prefix_length), strict=False))

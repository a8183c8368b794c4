"""The input of one load worker."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ratelab.errors import InputError
from ratelab.load.request import RequestTemplate
from ratelab.load.schedule import Schedule

CLIENT_PLACEHOLDER = "{client}"
_LISTENER_URL = re.compile(
    r"https?://(?:(?:[-\w]{1,63}\.)*[-\w]{1,63}\.?|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?", re.A | re.I
)


@dataclass(frozen=True)
class LoadPlan:
    schedule: Schedule
    templates: list[RequestTemplate]
    listeners: list[str]
    timeout: float
    worker: int = 0
    workers: int = 1
    request_ids: bool = False
    protocol: str = "http1"
    limiter_requests: Sequence[str] = ()
    """For listeners that are limiters: each class's serialized RateLimitRequest in hex, instead of its template."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        templates = [RequestTemplate(**template) for template in fields["templates"]]
        return replace(cls(**fields), schedule=Schedule(**fields["schedule"]), templates=templates)


def validate_listener_url(url: str) -> str:
    match = _LISTENER_URL.fullmatch(url)
    if not match or int(match[1] or 0) > 65535:
        fix = "Write it as http://HOST:PORT or https://HOST. Paths and credentials belong in the traffic's mix."
        raise InputError(re.sub(r"//.*@", "//", url), "this is not the address of a listener", fix)
    return url.removesuffix("/")

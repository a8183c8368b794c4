"""What a relay does to some of its connections, and how it recognizes their clients."""

import hashlib
import re
from typing import NamedTuple

SHARED_CLIENT = "relay"
"""Any client of the relay's first port that is neither a Sentinel nor a replica."""
_HANDSHAKE = re.compile(rb"\r\n(sentinel-[0-9a-f]{8})-|\r\n(REPLCONF)\r\n")
# The multiples of an irrational number are spread evenly modulo 1, so a share is exact even for few requests.
_SHARE_STEP, _JITTER_STEP = 0.6180339887, 0.7548776662


class Impairment(NamedTuple):
    action: str
    targets: list[str]
    """The services whose repair removes it."""
    clients: list[str] | None = None
    """None is every client."""
    delay: float = 0
    jitter: float = 0
    share: float = 1
    interval: float = 0
    """Between two resets."""

    @property
    def is_uniform(self) -> bool:
        return self.share == 1 and not self.jitter

    def get_request_delay(self, number: int) -> float:
        return self._vary_delay(number) if number * _SHARE_STEP % 1 < self.share else 0

    def get_delay_at(self, time: float) -> float:
        """Redis responds in order, so a delayed command holds up all later ones. The share is therefore one of time."""
        is_slow = time * self.share / (4 * self.delay) % 1 < self.share
        return self._vary_delay(int(time * 1e6) % 1000) if is_slow else 0

    def _vary_delay(self, number: int) -> float:
        return max(self.delay + self.jitter * (number * _JITTER_STEP % 1 * 2 - 1), 0)


def get_sentinel_client(name: str) -> str:
    """A Sentinel names its connections after its id, which the lab derives from its name."""
    return f"sentinel-{hashlib.sha1(name.encode()).hexdigest()[:8]}"


def identify_client(data: bytes) -> str | None:
    """Sentinels and replicas use the address that the limiters use, so only their first commands identify them."""
    match = _HANDSHAKE.search(data)
    return match and (match[1] or match[2]).decode()

"""Sends envoyproxy/ratelimit's statistics to StatsD over TCP, or to DogStatsD over UDP. Each worker sends its own."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from ratelab.limiter.connector import connect_socket
from ratelab.limiter.environment import format_address
from ratelab.limiter.metrics import BUCKET_BOUNDS, RULE_COUNTERS
from ratelab.limiter.service import RateLimitService
from ratelab.limiter.settings import StatsdSettings

SEND_TIMEOUT = 1
_RESPONSE_TIME = "ratelimit_server.ShouldRateLimit.response_time"

log = logging.getLogger(__name__)


class StatsdReporter:
    def __init__(self, service: RateLimitService, settings: StatsdSettings) -> None:
        self._service, self._settings = service, settings
        self._reported: Counter[tuple[str, float | None]] = Counter()  # by name, and for a timer by its value
        self._has_failed = False
        self._lock = asyncio.Lock()

    async def flush_periodically(self) -> None:
        while True:
            await asyncio.sleep(self._settings.flush_interval)
            await self.flush()

    async def flush(self) -> None:
        """Send the increase of each counter. After a failure, the next flush includes it."""
        async with self._lock:
            totals = await asyncio.to_thread(self._collect_totals)
            lines = [self._format_line(*series, count) for series, count in (totals - self._reported).items()]
            try:
                async with asyncio.timeout(SEND_TIMEOUT):
                    await self._send_lines(lines)
                self._reported, self._has_failed = totals, False
            except OSError as error:
                if not self._has_failed:
                    address, fix = format_address(self._settings.address), "Without StatsD, set USE_STATSD=false."
                    log.warning("Cannot send statistics to %s: %s. %s", address, error.strerror or "timeout", fix)
                self._has_failed = True

    def _collect_totals(self) -> Counter[tuple[str, float | None]]:
        totals: Counter[tuple[str, float | None]] = Counter()
        for name, value in self._iterate_counters():
            totals[name, None] += value
        for bound, count in zip((*BUCKET_BOUNDS, BUCKET_BOUNDS[-1]), self._service.response_time.counts, strict=True):
            totals[_RESPONSE_TIME, bound * 1000] += count
        return totals

    def _iterate_counters(self) -> Iterator[tuple[str, int]]:
        service = self._service
        for metrics in service.rule_metrics.list_metrics():
            for name in RULE_COUNTERS:
                yield f"ratelimit.service.rate_limit.{metrics.statsd_name}.{name}", getattr(metrics, name)
        for error_type, count in service.error_counts.items():
            yield f"ratelimit.service.call.should_rate_limit.{error_type}", count
        yield "ratelimit.service.config_load_success", service.rule_loader.success_count
        yield "ratelimit.service.config_load_error", service.rule_loader.error_count
        yield "ratelimit.service.global_shadow_mode", service.global_shadow_count
        yield "ratelimit_server.ShouldRateLimit.total_requests", service.request_count

    def _format_line(self, name: str, milliseconds: float | None, count: int) -> bytes:
        """The response times of one histogram bucket are one timer value, with a sample rate."""
        name, tags = "_".join(name.splitlines()), sorted(self._settings.tags.items())
        value = f"{count}|c" if milliseconds is None else f"{milliseconds:g}|ms|@{1 / count:.12f}"
        if self._settings.is_datadog:
            line = f"{name}:{value}" + ("|#" + ",".join(map(":".join, tags)) if tags else "")
        else:
            line = f"{name}{''.join(f'.__{key}={tag}' for key, tag in tags)}:{value}"
        return f"{line}\n".encode(errors="backslashreplace")

    async def _send_lines(self, lines: list[bytes]) -> None:
        loop, address = asyncio.get_running_loop(), self._settings.address
        if self._settings.is_datadog:
            transport, _ = await loop.create_datagram_endpoint(asyncio.DatagramProtocol, remote_addr=address)
            with closing(transport):
                for line in lines:
                    transport.sendto(line)
        elif lines:
            with await connect_socket(address, socket.AF_UNSPEC) as sock:
                await loop.sock_sendall(sock, b"".join(lines))

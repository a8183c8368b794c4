"""The Prometheus metrics of a run in progress, for `--metrics-port`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ratelab.errors import InputError
from ratelab.lab.service import LOOPBACK
from ratelab.outcomes import OUTCOMES
from ratelab.runner.live_totals import LATENCY_BOUNDS, LiveTotals


class RunCollector(Collector):
    def __init__(self, totals_by_run: dict[str, LiveTotals]) -> None:
        self._totals_by_run = totals_by_run

    def collect(self) -> Iterator[Metric]:
        planned = GaugeMetricFamily("ratelab_run_planned_requests", "Requests in the run's plan.", labels=["run"])
        requests = CounterMetricFamily(
            "ratelab_run_requests", "Completed requests.", labels=["run", "proxy", "class", "outcome"]
        )
        latency = HistogramMetricFamily(
            "ratelab_run_latency_seconds", "From a request's planned time to its response.", labels=["run"]
        )
        faults = GaugeMetricFamily("ratelab_run_fault_active", "1 while a fault is in effect.", labels=["run", "fault"])
        for run, totals in list(self._totals_by_run.items()):
            planned.add_metric([run], totals.planned_count)
            for (proxy, class_index, outcome), count in np.ndenumerate(totals.counts):
                labels = [run, totals.proxy_names[proxy], totals.class_names[class_index], list(OUTCOMES)[outcome]]
                requests.add_metric(labels, int(count))
            buckets = zip(map(floatToGoString, LATENCY_BOUNDS), totals.latency_counts.cumsum().tolist(), strict=True)
            latency.add_metric([run], list(buckets), totals.latency_sum)
            for label, is_active in totals.fault_states.items():
                faults.add_metric([run, label], is_active)
        yield from (planned, requests, latency, faults)


@contextmanager
def serve_metrics(endpoint: str, totals_by_run: dict[str, LiveTotals]) -> Iterator[str]:
    """`endpoint` is `PORT` on loopback, or `ADDRESS:PORT`. Yields the URL."""
    address, _, port = endpoint.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise InputError("--metrics-port", f"is {endpoint}; expected a port up to 65535, or ADDRESS:PORT")
    registry = CollectorRegistry()
    registry.register(RunCollector(totals_by_run))
    try:
        server, _ = start_http_server(int(port), address.strip("[]") or LOOPBACK, registry)
    except OSError as error:
        raise InputError(
            "--metrics-port", f"cannot listen on {endpoint}: {error.strerror}", "Choose another."
        ) from None
    with server:
        try:
            yield f"http://{address or LOOPBACK}:{server.server_port}/metrics"
        finally:
            server.shutdown()

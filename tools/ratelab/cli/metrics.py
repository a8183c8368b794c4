"""`ratelab run --metrics-port`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ratelab.cli.terminal import stderr_console
from ratelab.runner.exporter import serve_metrics
from ratelab.runner.observer import LiveOptions


@contextmanager
def expose_metrics(endpoint: str | None, live: LiveOptions) -> Iterator[None]:
    with ExitStack() as server:
        if endpoint:
            stderr_console.print(f"Metrics: {server.enter_context(serve_metrics(endpoint, live.totals_by_run))}")
        yield

"""All the labs at one location."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Event
from typing import Self, TypeVar

from ratelab.errors import LabError
from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.progress import HostProgressCallback, ProgressCallback

T = TypeVar("T")


def group_failures(failures: dict[str, str]) -> list[tuple[str, str]]:
    """Return pairs of comma-separated host names and the cause that they share."""
    hosts: dict[str, list[str]] = {}
    for host, cause in failures.items():
        hosts.setdefault(cause.removeprefix(f"{host}: "), []).append(host)
    return [(", ".join(names), cause) for cause, names in hosts.items()]


@dataclass
class Fleet:
    """Leaving the `with` block closes the connections. The labs stay up."""

    location: LabLocation
    labs: list[Lab] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The cause for each host, or lab, that could not be built or reached."""
    connections: ExitStack = field(default_factory=ExitStack)
    stopping: Event = field(default_factory=Event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connections.close()

    @property
    def has_multiple_labs(self) -> bool:
        """Counts unreachable labs too, so that the layout of the results does not depend on failures."""
        return len(self.labs) + len(self.failures) > 1

    def run_on_labs(self, operation: Callable[[Lab], T]) -> dict[str, T]:
        """Call `operation` on all labs in parallel. Return its results by lab name; a `LabError` goes to `failures`.

        Ctrl-C sets `stopping` and waits for the calls to return.
        """
        if len(self.labs) == 1:  # In the caller's thread, so that Ctrl-C interrupts it directly.
            return self._collect_results([(self.labs[0], lambda: operation(self.labs[0]))])
        with ThreadPoolExecutor(max(len(self.labs), 1)) as pool:
            try:
                return self._collect_results([(lab, pool.submit(operation, lab).result) for lab in self.labs])
            except BaseException:
                self.stopping.set()
                raise

    def create_progress_reporter(self, lab: Lab, progress: HostProgressCallback) -> ProgressCallback:
        """The callback raises KeyboardInterrupt once `stopping` is set."""

        def report_progress(activity: str) -> None:
            if self.stopping.is_set():
                raise KeyboardInterrupt
            progress(lab.name, activity)

        return report_progress

    def _collect_results(self, pending: Iterable[tuple[Lab, Callable[[], T]]]) -> dict[str, T]:
        results = {}
        for lab, get_result in pending:
            try:
                results[lab.name] = get_result()
            except LabError as error:
                self.failures[lab.name] = str(error)
        return results

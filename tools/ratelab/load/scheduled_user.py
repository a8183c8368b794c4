"""The Locust user that executes a schedule, under both `ratelab run` and `locust -f locustfiles/scheduled.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import gevent
from locust import User, task
from locust.env import Environment
from locust.exception import StopUser

from ratelab.load.plan import LoadPlan
from ratelab.load.recorder import RequestRecorder
from ratelab.load.scheduler import RequestScheduler


class LoadJob(ABC):
    """One execution of a plan. A subclass decides when it starts and where its records go."""

    def __init__(self, plan: LoadPlan) -> None:
        self.scheduler = RequestScheduler(plan, RequestRecorder(self.write_records))

    def run(self) -> None:
        connect_errors = self.scheduler.open_connections()
        self.scheduler.run_schedule(self.wait_for_start(connect_errors))

    @abstractmethod
    def wait_for_start(self, connect_errors: dict[str, OSError]) -> float:
        """Return the wall time at which the schedule starts. `connect_errors` is keyed by listener URL."""

    @abstractmethod
    def write_records(self, records: bytes) -> None: ...


class ScheduledUser(User):
    """Runs one job, then stops."""

    get_job: ClassVar[Callable[[Environment], LoadJob | None]]
    """Set by the program that starts Locust."""
    _job: LoadJob | None = None

    @task
    def run_job(self) -> None:
        self._job = ScheduledUser.get_job(self.environment)
        if self._job:
            # Locust kills the user's greenlet to stop it. A separate one can still record the pending responses.
            self._job_greenlet = gevent.spawn(self._job.run)
            self._job_greenlet.join()
        raise StopUser

    def on_stop(self) -> None:
        if self._job:
            self._job.scheduler.stop()
            self._job_greenlet.join()

"""A scenario's traffic, on its schedule: locust -f locustfiles/scheduled.py --scenario NAME --listeners URL,URL

Each user sends the whole schedule once, so one user generates the load that the scenario describes.
"""

import logging
import math
import time
from argparse import ArgumentParser

import gevent
from locust import events
from locust.env import Environment

from ratelab.errors import InputError
from ratelab.load.record import RECORD, Failure
from ratelab.load.scheduled_user import LoadJob, ScheduledUser
from ratelab.load.users import format_entry_name, get_listeners, is_failure
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.loading import load_scenario


class StatisticsJob(LoadJob):
    """Starts immediately, and adds its records to Locust's statistics."""

    def __init__(self, environment: Environment, scenario_name: str) -> None:
        traffic = load_scenario(scenario_name).traffic
        super().__init__(build_load_plan(traffic, get_listeners(environment)))
        self.environment = environment
        self.classes = list(traffic.mix.items())

    def run(self) -> None:
        super().run()
        quit_after_last_user(self.environment)

    def wait_for_start(self, connect_errors: dict[str, OSError]) -> float:
        for url, error in connect_errors.items():
            logging.warning("cannot connect to %s: %s", url, error)
        self.start_time = time.time()
        return self.start_time

    def write_records(self, records: bytes) -> None:
        """Response times count from the planned time."""
        for _, offset, _, class_index, _, sent_at, completed_at, status, failure, *_ in RECORD.iter_unpack(records):
            name, traffic_class = self.classes[class_index]
            is_dropped = math.isnan(sent_at)
            cause = "dropped" if is_dropped else Failure(failure).name.lower() if failure else f"status {status}"
            self.environment.events.request.fire(  # type: ignore[no-untyped-call]
                request_type=traffic_class.method,
                name=format_entry_name(name, status),
                response_time=None if is_dropped else (completed_at - self.start_time - offset) * 1000,
                response_length=0,
                exception=Exception(cause) if is_failure(status) else None,
                context={},
            )


def create_job(environment: Environment) -> LoadJob | None:
    assert environment.parsed_options
    try:
        return StatisticsJob(environment, environment.parsed_options.scenario)
    except InputError as error:
        logging.error(error)
        environment.process_exit_code = error.exit_code
        quit_after_last_user(environment)
        return None


def quit_after_last_user(environment: Environment) -> None:
    options, runner = environment.parsed_options, environment.runner
    if options and options.headless and runner and runner.user_count == 1:
        gevent.spawn(runner.quit)


def add_scenario_option(parser: ArgumentParser, **_: object) -> None:
    parser.add_argument("--scenario", default="two-envoys", help="a file, or the name of a bundled scenario")


events.init_command_line_parser.add_listener(add_scenario_option)  # type: ignore[no-untyped-call]
ScheduledUser.get_job = create_job

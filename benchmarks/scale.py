"""The load of several hosts against one Envoy, as the number of workers grows. Needs root.

Every worker is given the same rate. The hosts share this machine's cores, so a flat CPU time for a request is what
shows that each added core would add the same load.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import print_table

from ratelab.lab.lab import Lab
from ratelab.lab.location import LabLocation
from ratelab.progress import ignore_progress
from ratelab.runner.capacity import provision_one_lab
from ratelab.runner.workers import LoadGenerator
from ratelab.scenario.loading import load_scenario
from ratelab.scenario.traffic import Traffic
from ratelab.storage.recording import Recording
from support import hosts

SECONDS = 4
LOAD_HOST_COUNT = 3
LAYOUTS = (1, 1), (2, 2), (3, 3), (3, 6), (3, 12), (1, 12)  # hosts, and workers in all


def measure_layout(lab: Lab, host_count: int, worker_count: int, rate_per_worker: int) -> list[str]:
    mix = {"all": {"clients": 10_000, "headers": {"x-user": "u{client}"}}}
    schedule = {"rate": rate_per_worker * worker_count, "duration": SECONDS, "workers": worker_count}
    traffic = Traffic.model_validate(schedule | {"mix": mix})
    with tempfile.TemporaryDirectory() as directory:
        with LoadGenerator(traffic, lab.listeners, lab.load_hosts[:host_count], Path(directory)) as load:
            load.start(time.time() + 0.5)
            load.wait(SECONDS + 30)
        recording = Recording(Path(directory))
        rows = np.concatenate(list(recording.iterate_chunks()))
    answered_count = int((rows["status"] > 0).sum())
    cpu_seconds = sum(worker.cpu_seconds or np.nan for worker in recording.workers)
    rates = (f"{count / SECONDS:,.0f}/s" for count in (len(rows), answered_count))
    return [str(host_count), str(worker_count), *rates, f"{cpu_seconds / answered_count * 1e6:.0f} µs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", type=int, default=250, help="requests a second for each worker")
    arguments = parser.parse_args()
    if reason := hosts.get_skip_reason():
        raise SystemExit(reason)
    routes = "routes=[{prefix: /api}]"  # Envoy answers other paths itself, which leaves the cores to the workers.
    scenario = load_scenario("shared-counter", [routes, "lab.proxies=1", "lab.limiters=1", "expect="])
    with (
        hosts.start_network([hosts.DEBIAN_12] * (LOAD_HOST_COUNT + 1)) as network,
        tempfile.TemporaryDirectory() as directory,
    ):
        server, *load_hosts = network.machines
        groups = {name: [server] for name in ("redis", "ratelimit", "echo", "envoy")} | {"load": load_hosts}
        location = LabLocation(network.write_inventory(Path(directory, "inventory.ini"), groups))
        with provision_one_lab(scenario, location, ignore_progress) as (lab, _):
            rows = [measure_layout(lab, *layout, arguments.rate) for layout in LAYOUTS]
    print_table("Workers over hosts", ["Hosts", "Workers", "Offered", "Answered", "CPU for a request"], rows)


if __name__ == "__main__":
    main()

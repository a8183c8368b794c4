"""The time of `ratelab rules preview` on a million generated requests: `python benchmarks/preview.py`."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import print_table

from support.preview_run import write_run

REQUEST_COUNT, RATE = 1_000_000, 10_000
SCENARIO = """
rules: {rules}
routes:
  - {{prefix: /, rate_limits: [{{actions: [{{request_headers: {{header_name: x-user, descriptor_key: user}}}}]}}]}}
traffic: {{requests: {requests}, mix: {{users: {{clients: {clients}, headers: {{x-user: "u{{client}}"}}}}}}}}
"""
CURRENT = "{domain: api, descriptors: [{key: user, rate_limit: {unit: minute, requests_per_unit: 100}}]}"
CANDIDATE = CURRENT.replace("100}", "5, algorithm: sliding_window}")


def measure_preview(client_count: int, distribution: str) -> list[str]:
    clients = np.arange(REQUEST_COUNT) % client_count
    if distribution == "Zipf":
        weights = 1 / np.arange(1, client_count + 1)
        clients = np.random.default_rng(1).choice(client_count, REQUEST_COUNT, p=weights / weights.sum())
    with tempfile.TemporaryDirectory() as directory:
        run_path, candidate_path = Path(directory, "run"), Path(directory, "candidate.yaml")
        candidate_path.write_text(CANDIDATE)
        scenario = SCENARIO.format(rules=CURRENT, requests=REQUEST_COUNT, clients=client_count)
        write_run(run_path, scenario, np.arange(REQUEST_COUNT) / RATE, client=clients)
        started = time.perf_counter()
        command = [sys.executable, "-m", "ratelab", "rules", "preview", str(candidate_path), str(run_path)]
        headline = re.search(r"(\S+) of \S+ requests would change", subprocess.check_output(command, text=True))
        seconds = time.perf_counter() - started
    return [
        f"{len(np.unique(clients)):,}",
        distribution,
        headline[1].replace("None", "0") if headline else "0",
        f"{seconds:.1f}",
    ]


if __name__ == "__main__":
    cases = [(100, "even"), (100_000, "even"), (1_000_000, "Zipf"), (400_000, "even"), (1_000_000, "even")]
    columns = ["Distinct clients", "Distribution", "Outcomes changed", "Seconds"]
    print_table(f"A preview of {REQUEST_COUNT:,} requests", columns, [measure_preview(*case) for case in cases])

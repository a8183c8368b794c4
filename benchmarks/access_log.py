"""`ratelab rules preview --log` against GoAccess on the same file: `python benchmarks/access_log.py [LINES]`.

GoAccess reads only the first 1,000,000 lines, and ratelab is timed on those too.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from measure import print_table

from support.access_logs import write_log

COMPARED_LINE_COUNT = BATCH_SIZE = 1_000_000
CLIENT_COUNT, RATE = 1_000_000, 1000
RULES = "{domain: api, descriptors: [{key: remote_address, rate_limit: {unit: minute, requests_per_unit: 60%s}}]}"


def generate_log(path: Path, line_format: str, line_count: int) -> Path:
    """Clients follow Zipf's law, and each line is up to a second out of order."""
    random, weights = np.random.default_rng(1), 1 / np.arange(1, CLIENT_COUNT + 1)
    for start in range(0, line_count, BATCH_SIZE):
        size = min(BATCH_SIZE, line_count - start)
        clients = pl.Series(random.choice(CLIENT_COUNT, size, p=weights / weights.sum()))
        addresses = pl.select(
            pl.format("10.{}.{}.{}", clients // 65536, clients // 256 % 256, clients % 256)
        ).to_series()
        paths = "/items/" + pl.Series(random.integers(0, 10_000, size)).cast(pl.String)
        write_log(
            path, line_format, (start + np.arange(size)) / RATE + random.random(size), address=addresses, path=paths
        )
    return path


def measure_command(*command: object) -> list[str]:
    """GNU time reports the peak memory of the command alone. A child of this process would inherit its peak."""
    with tempfile.NamedTemporaryFile("r") as usage:
        started = time.perf_counter()
        subprocess.run(
            ["time", "-f", "%U %S %M", "-o", usage.name, *map(str, command)], check=True, capture_output=True
        )
        seconds, (user, system, kibibytes) = time.perf_counter() - started, map(float, usage.read().split())
    return [f"{seconds:.1f}", f"{user + system:.1f}", f"{kibibytes / 1024:,.0f}"]


def measure_preview(log_path: Path, settings: str = "") -> list[str]:
    (rules_path := log_path.with_name("rules.yaml")).write_text(RULES % settings)
    flags = ["--log", log_path, "--rules", rules_path, "--out", log_path.with_name("report.html")]
    return measure_command(sys.executable, "-m", "ratelab", "rules", "preview", *flags)


def main(line_count: int) -> None:
    if missing := [program for program in ("goaccess", "time") if not shutil.which(program)]:
        sys.exit(f"Install the Debian packages: {' '.join(missing)}")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path, compared = Path(directory, "access.log"), f"{COMPARED_LINE_COUNT:,}"
        generate_log(path, "combined", COMPARED_LINE_COUNT)
        flags = ["--log-format=COMBINED", "--no-progress", "-o", path.with_name("goaccess.html")]
        rows.append(["GoAccess", "combined", compared, *measure_command("goaccess", path, *flags)])
        rows.append(["ratelab", "combined", compared, *measure_preview(path)])
        rows.append(
            ["ratelab, token bucket", "combined", compared, *measure_preview(path, ", algorithm: token_bucket")]
        )
        for line_format in ("combined", "envoy", "gateway") if line_count <= 10_000_000 else ("combined",):
            path.unlink()
            rows.append(
                [
                    "ratelab",
                    line_format,
                    f"{line_count:,}",
                    *measure_preview(generate_log(path, line_format, line_count)),
                ]
            )
    print_table("A limit for each address", ["Program", "Format", "Lines", "Seconds", "CPU seconds", "Peak MiB"], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)

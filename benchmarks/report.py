"""The size of a large run's report, and the time to write and to draw it.

Usage: `python benchmarks/report.py [MILLIONS] [OUTPUT_DIRECTORY]`
"""

import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

from measure import print_table

from analysis import generate_run
from ratelab.analysis.analyzer import analyze_run
from ratelab.report import PAGE, write_reports
from ratelab.storage.stored_run import open_run
from support.browser import launch_chromium, open_page

CLIENT_COUNT = 10_000
REPEAT_COUNT = 5
WAIT_FOR_PAINT = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))))"


def measure_draw_times(page_path: Path) -> list[float]:
    """Seconds from the start of the navigation to the first frame that has every chart."""
    times = []
    with launch_chromium() as browser:
        for _ in range(REPEAT_COUNT):
            with open_page(browser, page_path.absolute().as_uri()) as page:
                times.append(page.evaluate(WAIT_FOR_PAINT) / 1000)
                assert page.locator("canvas").count() == page.locator("[data-chart]").count() > 0
    return times


def main(millions: str = "10", output_directory: str = "") -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = generate_run(Path(output_directory or temporary_directory), float(millions), CLIENT_COUNT)
        result = analyze_run(open_run(path))
        samples = {
            "write the reports": timeit.repeat(lambda: write_reports(result, path), number=1, repeat=REPEAT_COUNT),
            "open and draw in Chromium": measure_draw_times(path / PAGE),
        }
        title = f"{result.totals.planned:,} requests, {PAGE} of {(path / PAGE).stat().st_size / 1000:,.0f} kB"
    rows = [[task, f"{median(times):.2f} s", f"{max(times):.2f} s"] for task, times in samples.items()]
    print_table(title, ["", f"Median of {REPEAT_COUNT}", "Slowest"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Verifies the analysis against simulated labs with known ground truth: `python benchmarks/simulation.py [RUNS]`."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from measure import print_table

from support.ground_truth import verify_seed


def main(run_count: str = "10000", first_seed: str = "0") -> int:
    categories, error_counts = Counter[str](), Counter[str]()
    for seed in range(int(first_seed), int(first_seed) + int(run_count)):
        with tempfile.TemporaryDirectory() as directory:
            category, errors = verify_seed(seed, Path(directory))
        categories[category] += 1
        if errors:
            error_counts[category] += 1
            print(f"seed {seed}: {category}: {'; '.join(errors)}", flush=True)
    rows = [[name, f"{count:,}", f"{error_counts[name]:,}"] for name, count in sorted(categories.items())]
    print_table(f"{int(run_count):,} simulated runs", ["Stack", "Runs", "Runs with a wrong result"], rows)
    return 1 if error_counts else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""A user's config at scale: `python benchmarks/capture.py`. Each row is one whole command."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import generated

RATELAB = str(Path(sys.executable).with_name("ratelab"))
DUMP_MEBIBYTES = 100


def time_command(directory: Path, *arguments: str, until: str = "") -> float:
    """Until the command ends, or until it first prints `until`."""
    start, seconds = time.perf_counter(), 0.0
    with subprocess.Popen(
        [RATELAB, *arguments], cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        for line in process.stdout:
            seconds = seconds or (time.perf_counter() - start if until and until in line else 0)
    if process.returncode in (2, 4):
        sys.exit(f"ratelab {' '.join(arguments)} failed: {line}")
    return seconds or time.perf_counter() - start


def write_mesh_dump(path: Path, routes: int) -> None:
    """The config, among the clusters and listeners of services that have no limits."""
    resources = generated.generate_envoy_config(routes)["static_resources"]
    unrelated = {"filter_chains": [{"filters": [{"name": "tcp", "typed_config": {"cluster": "api"}}] * 10}]}
    size = len(json.dumps(unrelated, indent=4))
    listeners = [unrelated | {"name": f"outbound-{index}"} for index in range(DUMP_MEBIBYTES * 2**20 // size // 2)]
    clusters = [{"cluster": cluster} for cluster in resources["clusters"]]
    active = [{"active_state": {"listener": listener}} for listener in listeners + resources["listeners"]]
    path.write_text(
        json.dumps({"configs": [{"dynamic_active_clusters": clusters}, {"dynamic_listeners": active}]}, indent=2)
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory, files = Path(name), ["--rules", "rules.yaml", "--envoy", "envoy.yaml"]
        for routes, rules_per_route in ((200, 1), (2000, 1), (2000, 10)):
            rules = generated.write_yaml(directory / "rules.yaml", generated.generate_rules(routes, 1, rules_per_route))
            generated.write_yaml(directory / "envoy.yaml", generated.generate_envoy_config(routes))
            size = f"{routes:,} routes and {routes * rules_per_route:,} rules"
            print(f"{size}, run until the first request: {time_command(directory, 'run', *files, until='load:'):.1f} s")
            print(f"{size}, check: {time_command(directory, 'check', 'rules.yaml', 'envoy.yaml'):.1f} s")
        rules = generated.write_yaml(directory / "rules.yaml", generated.generate_rules(200, seed=1))
        write_mesh_dump(dump := directory / "dump.json", 200)
        seconds = time_command(directory, "check", "rules.yaml", dump.name)
        print(f"a dump of {dump.stat().st_size / 2**20:,.0f} MiB, check: {seconds:.1f} s")
        generated.write_yaml(directory / "scenario.yaml", generated.generate_scenario(rules, 200, 1, 1_000_000))
        print(f"a million clients, check: {time_command(directory, 'check', 'scenario.yaml'):.1f} s")


if __name__ == "__main__":
    main()

"""The names and the `key=value` format of the files that the eight steps produce."""

import re
from collections.abc import Mapping
from pathlib import Path

ARTIFACT_NAMES = REDIS, RULES, ENVOY_A, ENVOY_B, REMAINING, GLOBAL, LOCAL, OUTAGE, REPORT = (
    "01-redis.txt",
    "runtime/config/edge.yaml",
    "envoy-a.yaml",
    "envoy-b.yaml",
    "04-remaining.txt",
    "05-global.txt",
    "06-local.txt",
    "07-fail.txt",
    "08-report.md",
)
FREE_LIMIT, PRO_LIMIT, BUCKET_SIZE = 3, 100, 2
REQUEST_KEYS = ("a1", "b1", "a2", "b2", "a3", "b3", "a4", "b4")
"""The requests of steps 5 and 6 in order, each as its proxy and its sequence number at that proxy."""
ASSIGNMENT = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\S*)\s*?$", re.MULTILINE)

Artifacts = Mapping[str, str]
"""The text of each artifact that exists, by name."""


def format_values(values: Mapping[str, object]) -> str:
    return "".join(f"{key}={value}\n" for key, value in values.items())


def parse_values(text: str) -> dict[str, str]:
    return dict(ASSIGNMENT.findall(text.lower()))


def count_admitted(text: str, proxy: str = "") -> int:
    statuses = parse_values(text)
    return sum(statuses.get(key) == "200" for key in REQUEST_KEYS if key.startswith(proxy))


def compute_totals(artifacts: Artifacts) -> dict[str, object]:
    """Return the report's values that follow from steps 5 to 7."""
    return {
        "global_ok_total": count_admitted(artifacts[GLOBAL]),
        "local_ok_total": count_admitted(artifacts[LOCAL]),
        "fail_open_code": parse_values(artifacts[OUTAGE]).get("down_code", ""),
    }


def write_artifacts(artifacts: Artifacts, directory: Path) -> None:
    """Raise FileExistsError rather than replace a file."""
    for name, text in artifacts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (directory / name).open("x", encoding="utf-8") as file:
            file.write(text)

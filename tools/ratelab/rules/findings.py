"""A warning about a user's file, and how a user accepts one."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from ratelab.yaml_document import split_location

MAX_LISTED_LOCATIONS = 3
_IGNORE_COMMENT = re.compile(r"#\s*ratelab:\s*ignore\b([\w\s,-]*)", re.IGNORECASE)

WarningId = Literal[
    "bypass",
    "client-chosen-address",
    "cost-above-limit",
    "default-bucket-caps-descriptor",
    "default-timeout",
    "delay-beyond-timeout",
    "direct-response",
    "domain-mismatch",
    "duplicate-filter",
    "evicted-buckets",
    "exact-path",
    "failure-mode-conflict",
    "failure-status",
    "header-match-key",
    "ignored-cost",
    "ineffective-flag",
    "inherited-limit",
    "invalid-header-text",
    "key-collision",
    "limiter-without-http2",
    "month-length",
    "not-enforced",
    "overridden-limit",
    "path-with-query",
    "pattern-as-value",
    "shadowed-route",
    "shadowed-wildcard",
    "stage-without-filter",
    "unknown-replaces",
    "unlimited-class",
    "unmatched-descriptor",
    "unreachable-local-descriptor",
    "unreachable-rule",
    "unread-limit",
    "wasted-quota",
    "wildcard-counters",
]


class Finding(NamedTuple):
    id: WarningId
    where: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}. {self.fix} [{self.id}]"


def split_warning_ids(texts: Iterable[str]) -> list[str]:
    return " ".join(texts).lower().replace(",", " ").split()


def remove_accepted(findings: Iterable[Finding], ignored_ids: Container[str] = ()) -> list[Finding]:
    """Drop duplicates, `ignored_ids`, and findings that a comment on their line, or alone above it, accepts."""

    @cache
    def read_lines(path: str) -> list[str]:
        content = Path(path).read_bytes() if Path(path).is_file() else b""
        return [line.decode(errors="replace") for line in content.splitlines()]

    def is_accepted(finding: Finding) -> bool:
        path, number = split_location(finding.where)
        if number is None or number > len(lines := read_lines(path)):
            return False
        previous = lines[number - 2] if number > 1 and lines[number - 2].lstrip().startswith("#") else ""
        comments = _IGNORE_COMMENT.findall(previous) + _IGNORE_COMMENT.findall(lines[number - 1])
        return finding.id in split_warning_ids(comments)

    return [finding for finding in dict.fromkeys(findings) if not (finding.id in ignored_ids or is_accepted(finding))]


def summarize_findings(findings: Iterable[Finding]) -> list[str]:
    """One message for all findings that have the same id and fix."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.id, finding.fix].append(finding)
    messages = []
    for first, *others in groups.values():
        locations = list(dict.fromkeys(other.where for other in others if other.where != first.where))
        listed, rest = ", ".join(locations[:MAX_LISTED_LOCATIONS]), len(locations) - MAX_LISTED_LOCATIONS
        suffix = f" Also at {listed}{f' and {rest:,} more' if rest > 0 else ''}." if locations else ""
        messages.append(str(first._replace(fix=first.fix + suffix)))
    return messages

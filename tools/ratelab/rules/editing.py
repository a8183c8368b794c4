"""Changes the numbers in rule files, and keeps every other character."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ratelab.errors import InputError
from ratelab.rules.model import Rule
from ratelab.yaml_document import Map, Node, Seq, Text, split_location

_COUNT_KEYS = {"requests_per_unit": "limit", "burst": "burst"}
_COUNT = re.compile(rb"""(?<![\w-])(?:requests_per_unit|burst)["']?\s*:\s*(?:&\S+\s+)?["']?([\w+.]+)""")


def rewrite_limits(documents: Sequence[Map], rules: Sequence[Rule]) -> dict[Path, bytes]:
    """The content of each file of `documents`, with the limits of `rules`, which replace theirs one for one.

    A number that several rules share through an anchor gets the highest of their values.
    """
    nodes: dict[int, Text] = {}
    values = defaultdict[int, list[int]](list)
    for settings, rule in zip((limit for root in documents for limit in _iterate_limits(root)), rules, strict=True):
        for mapping, window in zip(_list_windows(settings), rule.windows, strict=False):
            for key, node in mapping.items():
                if key in _COUNT_KEYS and isinstance(node, Text) and not node.null:
                    nodes[id(node)] = node
                    values[id(node)].append(getattr(window, _COUNT_KEYS[key]))
    edits = {split_location(root.where)[0]: defaultdict[int, list[tuple[Text, int]]](list) for root in documents}
    for identity, node in nodes.items():
        path, line = split_location(node.where)
        edits[path][line or 0].append((node, max(values[identity])))
    return {Path(path): _replace_counts(Path(path).read_bytes(), by_line) for path, by_line in edits.items()}


def _iterate_limits(parent: Map) -> Iterator[Map]:
    """In the order of `RuleSet.rules`."""
    children = parent.get("descriptors")
    for child in children if isinstance(children, Seq) else ():
        if isinstance(child, Map):
            if isinstance(limit := child.get("rate_limit"), Map):
                yield limit
            yield from _iterate_limits(child)


def _list_windows(limit: Map) -> list[Map]:
    windows: Node | None = limit.get("windows")
    return [window for window in windows.values() if isinstance(window, Map)] if isinstance(windows, Map) else [limit]


def _replace_counts(content: bytes, edits: Mapping[int, list[tuple[Text, int]]]) -> bytes:
    lines = content.splitlines(keepends=True)
    for number, line_edits in edits.items():
        line = b"".join(lines[number - 1 : number])
        matches = list(_COUNT.finditer(line))[: len(line_edits)]  # Any others are in a comment.
        if [match[1].decode() for match in matches] != [node for node, _ in line_edits]:
            fix = "Write it as `requests_per_unit: NUMBER` on one line of a UTF-8 file."
            raise InputError(line_edits[0][0].where, "this limit cannot be edited", fix)
        for match, (_, value) in reversed(list(zip(matches, line_edits, strict=True))):
            line = line[: match.start(1)] + str(value).encode() + line[match.end(1) :]
        lines[number - 1] = line
    return b"".join(lines)

"""A YAML tree without type resolution: every scalar is a string, and every node has its file and line."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from ratelab.errors import InputError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_NODES = 1_000_000  # counted with aliases expanded
MAX_SUGGESTIONS = 20
_TEMPLATE_ACTION = re.compile(r"\{\{-? *(\$?\.[A-Z]|(if|range|with|include|template|define|toYaml) )")


class Text(str):
    __slots__ = ("plain", "where")
    plain: bool  # written without quotes
    where: str

    @property
    def null(self) -> bool:
        return self.plain and self in ("", "~", "null", "Null", "NULL")


class Seq(list["Node"]):
    __slots__ = ("where",)
    where: str


class Map(dict[str, "Node"]):
    """The keys are `Text` too."""

    __slots__ = ("where",)
    where: str


Node: TypeAlias = Text | Seq | Map


def read_documents(path: Path, max_bytes: int = MAX_BYTES) -> list[Node]:
    """Read the non-empty documents of a file."""
    return parse_documents(read_bytes(path, max_bytes), str(path), max_bytes=max_bytes)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1) if path.stat().st_size <= max_bytes else None
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}", "Check the path.") from None
    if content is None or len(content) > max_bytes:
        raise _build_size_error(path, max_bytes)
    return content


def _build_size_error(source: object, max_bytes: int) -> InputError:
    return InputError(source, f"is larger than {max_bytes // 2**20} MiB", "Split it into several files.")


def parse_documents(content: str | bytes, source: str, first_line: int = 1, max_bytes: int = MAX_BYTES) -> list[Node]:
    if len(content) > max_bytes:
        raise _build_size_error(source, max_bytes)
    try:
        return _parse_content(content, source, first_line)
    except InputError:
        text = content if isinstance(content, str) else content.decode(errors="replace")
        if not (action := _TEMPLATE_ACTION.search(text)):
            raise
        line = first_line + text.count("\n", 0, action.start())
        fix = "Render it first: helm template CHART > manifest.yaml"
        raise InputError(f"{source}:{line}", "is a Helm template", fix) from None


def _parse_content(content: str | bytes, source: str, first_line: int) -> list[Node]:
    try:
        return _TreeBuilder(yaml.parse(content, yaml.CSafeLoader), source, first_line).build_documents()
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        fix = "Indent with spaces, not tabs or non-breaking spaces, and quote values that hold any of : # { [ * & % `"
        raise InputError(f"{source}:{line}", f"YAML syntax: {error.problem}", fix) from None
    except yaml.reader.ReaderError as error:
        raise InputError(source, f"is not text at byte {error.position}: {error.reason}", "Save it as UTF-8.") from None


def split_location(location: str) -> tuple[str, int | None]:
    """The file and the line of a node's `where`."""
    path, _, line = location.rpartition(":")
    return (path, int(line)) if line.isdecimal() else (location, None)


def dump_yaml(value: object) -> str:
    """Serialize `value`, preserving the source spelling of each `Text`."""
    events: list[yaml.Event] = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()]
    _add_events(value, events)
    events += yaml.DocumentEndEvent(), yaml.StreamEndEvent()
    return str(yaml.emit(events, Dumper=yaml.CSafeDumper, allow_unicode=True, width=1000))


def suggest_alternative(word: str, candidates: Iterable[str]) -> str:
    """Suggest the closest candidate for `word`, or list the candidates."""
    choices = {choice.lower(): choice for choice in candidates}
    if close_matches := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {choices[close_matches[0]]}?"
    listed = ", ".join(list(choices.values())[:MAX_SUGGESTIONS])
    if len(choices) > MAX_SUGGESTIONS:
        listed += " and more"
    return f"Use one of: {listed}." if listed else ""


class _TreeBuilder:
    def __init__(self, events: Iterator[Any], source: str, first_line: int) -> None:
        self.events, self.source, self.first_line = events, source, first_line
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its size and its height
        self.size = self.max_depth = 0

    def build_documents(self) -> list[Node]:
        nodes = [self._build_node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        return [node for node in nodes if not (isinstance(node, Text) and node.null)]

    def _build_node(self, event: Any, depth: int) -> Node:
        where = f"{self.source}:{event.start_mark.line + self.first_line}"
        if type(event) is yaml.AliasEvent:
            if event.anchor not in self.anchors:
                raise InputError(where, f"*{event.anchor} names no earlier anchor", "Quote a value that starts with *.")
            target, size, height = self.anchors[event.anchor]
            self._check_limits(size, depth + height, where)
            return target
        initial_size, outer_max_depth = self.size, self.max_depth
        self.max_depth = depth  # reset, to measure this node's height
        self._check_limits(1, depth, where)
        node: Node
        if type(event) is yaml.ScalarEvent:
            node = Text(event.value)
            node.plain = event.implicit[0]
        else:
            node = (
                self._build_mapping(depth)
                if type(event) is yaml.MappingStartEvent
                else Seq(self._build_children(depth))
            )
        node.where = where
        if event.anchor:
            self.anchors[event.anchor] = node, self.size - initial_size, self.max_depth - depth
        if outer_max_depth > self.max_depth:
            self.max_depth = outer_max_depth
        return node

    def _check_limits(self, node_count: int, depth: int, where: str) -> None:
        self.size += node_count
        if depth > self.max_depth:
            self.max_depth = depth
        if depth > MAX_DEPTH:
            raise InputError(where, f"is nested more than {MAX_DEPTH} levels deep", "Flatten it.")
        if self.size > MAX_NODES:
            raise InputError(where, f"holds more than {MAX_NODES:,} values with aliases expanded", "Split the file.")

    def _build_children(self, depth: int) -> list[Node]:
        nodes = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            nodes.append(self._build_node(event, depth + 1))
        return nodes

    def _build_mapping(self, depth: int) -> Map:
        nodes, mapping = self._build_children(depth), Map()
        for key, value in zip(nodes[::2], nodes[1::2], strict=True):
            if not isinstance(key, Text):
                raise InputError(key.where, "a key is not plain text", "Quote values that start with { or [.")
            if key in mapping:
                raise InputError(key.where, f"{key} is given twice", "Remove one, or start a new item with a dash.")
            mapping[key] = value
        if "<<" in mapping:
            _apply_merge_key(mapping)
        return mapping


def _apply_merge_key(mapping: Map) -> None:
    preceding_keys = list(mapping)[: list(mapping).index("<<")]
    merged = mapping.pop("<<")
    for base in merged if isinstance(merged, Seq) else [merged]:
        if not isinstance(base, Map):
            raise InputError(base.where, "<< can only merge a mapping", "Point it at an anchored mapping.")
        if key := next((key for key in preceding_keys if key in base), None):
            cause = f"<< comes after {key} and sets it too. YAML parsers differ on which takes precedence"
            raise InputError(mapping[key].where, cause, "Put << first.")
        mapping.update({key: value for key, value in base.items() if key not in mapping})


def _add_events(value: object, events: list[yaml.Event]) -> None:
    """Replaces PyYAML's representer and serializer, which take several times as long as its emitter."""
    if isinstance(value, dict):
        events.append(yaml.MappingStartEvent(None, None, True))
        for item in chain.from_iterable(value.items()):
            _add_events(item, events)
        events.append(yaml.MappingEndEvent())
    elif isinstance(value, list | tuple):
        events.append(yaml.SequenceStartEvent(None, None, True))
        for item in value:
            _add_events(item, events)
        events.append(yaml.SequenceEndEvent())
    elif isinstance(value, str):
        events.append(
            _build_scalar_event(str(value), value.plain if isinstance(value, Text) else _resolves_to_string(value))
        )
    else:
        events.append(_build_scalar_event(json.dumps(value), True))


@lru_cache(maxsize=4096)
def _build_scalar_event(text: str, plain: bool) -> yaml.Event:
    # Only double quotes preserve every type of line break.
    return yaml.ScalarEvent(None, None, (plain, True), text, style=None if plain else '"')


@lru_cache(maxsize=4096)
def _resolves_to_string(text: str) -> bool:
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    return text.isprintable() and tag == "tag:yaml.org,2002:str"

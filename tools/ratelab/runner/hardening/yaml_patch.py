"""Applies the difference between two values to the YAML or JSON text of the first. Comments and layout stay."""

import json
import textwrap
from collections.abc import Callable, Iterator
from difflib import unified_diff
from typing import Any, NamedTuple

import yaml


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def patch_text(text: str, root: yaml.Node, old: Any, new: Any, normalize_key: Callable[[str], str] = str) -> str:
    """`root` is the node of `text` that was read as `old`. A collection that loses an item is written again."""
    editor = _Editor(text, normalize_key)
    # A node with aliases is visited once for each.
    for start, end, replacement in sorted(
        dict.fromkeys(reversed(list(editor.find_edits(root, old, new)))), key=lambda edit: -edit.start
    ):
        text = text[:start] + replacement + text[end:]
    return text


def format_diff(path: str, before: str, after: str) -> str:
    """For `patch -p0`."""
    lines = unified_diff(_split_lines(before), _split_lines(after), path, path)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, only at line feeds, as `patch` does."""
    *lines, last = text.split("\n")
    return [f"{line}\n" for line in lines] + ([last] if last else [])


def dump_block(value: Any) -> str:
    return yaml.safe_dump(json.loads(json.dumps(value)), sort_keys=False, width=120, allow_unicode=True).rstrip("\n")


def _has_only_insertions(old: Any, new: Any) -> bool:
    """A new item is recognized by its `name`, and must precede an existing one."""
    if not (isinstance(old, list) and isinstance(new, list) and old):
        return False
    names, new_names = ([_get_name(item) for item in items] for items in (old, new))
    is_extended = None not in names and names == [name for name in new_names if name in names]
    return len(old) == len(new) or (is_extended and new_names[-1] in names)


def _get_name(item: Any) -> object:
    return item.get("name") if isinstance(item, dict) else None


class _Editor:
    def __init__(self, text: str, normalize_key: Callable[[str], str]) -> None:
        self._text, self._normalize_key = text, normalize_key

    def find_edits(self, node: yaml.Node, old: Any, new: Any) -> Iterator[_Edit]:
        if old == new:
            return
        if (
            isinstance(node, yaml.MappingNode)
            and node.value
            and isinstance(old, dict)
            and isinstance(new, dict)
            and old.keys() <= new.keys()
        ):
            yield from self._edit_mapping(node, old, new)
        elif isinstance(node, yaml.SequenceNode) and _has_only_insertions(old, new) and len(node.value) == len(old):
            yield from self._edit_sequence(node, old, new)
        else:
            start = node.start_mark.index
            is_block = isinstance(node, yaml.CollectionNode) and not node.flow_style
            if is_block and (head := self._text[:start].rstrip()).endswith(":"):
                start = len(head)  # A block list may be as far left as its key.
            yield _Edit(start, self._find_end(node), " " * (self._text[start - 1] == ":") + self._dump_flow(new))

    def _edit_mapping(self, node: yaml.MappingNode, old: dict[str, Any], new: dict[str, Any]) -> Iterator[_Edit]:
        children = {self._normalize_key(str(key.value)): value for key, value in node.value}
        for key in (key for key in new if key in children):
            yield from self.find_edits(children[key], old.get(key), new[key])
        if not (added := {key: value for key, value in new.items() if key not in children and old.get(key) != value}):
            return
        last_key, end = node.value[-1][0], self._find_end(node if not node.flow_style else node.value[-1][1])
        indent, start = " " * last_key.start_mark.column, last_key.start_mark.index
        is_alias = end <= start  # An alias has the position of its anchor.
        if node.flow_style:
            entries = self._dump_flow(added)[1:-1]
            separator = ", " if self._text[start - len(indent) : start] != indent else f",\n{indent}"
            yield _Edit(start, start, entries + separator) if is_alias else _Edit(end, end, separator + entries)
        elif is_alias:
            yield _Edit(start, start, f"{textwrap.indent(dump_block(added), indent).lstrip()}\n{indent}")
        else:
            line_end = (self._text + "\n").index("\n", end)
            yield _Edit(line_end, line_end, "\n" + textwrap.indent(dump_block(added), indent))

    def _edit_sequence(self, node: yaml.SequenceNode, old: list[Any], new: list[Any]) -> Iterator[_Edit]:
        names = list(map(_get_name, old))
        pending = iter(zip(node.value, old, strict=True))
        child, old_item = next(pending)
        for item in new:
            if len(new) == len(old) or _get_name(item) in names:
                yield from self.find_edits(child, old_item, item)
                child, old_item = next(pending, (child, old_item))
            elif node.flow_style:
                yield _Edit(child.start_mark.index, child.start_mark.index, f"{self._dump_flow(item)}, ")
            else:
                dash = self._text.rindex("-", 0, child.start_mark.index)
                indent = " " * (dash - self._text.rfind("\n", 0, dash) - 1)
                yield _Edit(dash, dash, f"{textwrap.indent(dump_block([item]), indent).lstrip()}\n{indent}")

    def _find_end(self, node: yaml.Node) -> int:
        """A block collection's own end is at the next token, beyond any comments."""
        if isinstance(node, yaml.CollectionNode) and not node.flow_style:
            last = node.value[-1]
            return self._find_end(last[1] if isinstance(node, yaml.MappingNode) else last)
        return len(self._text[: node.end_mark.index].rstrip())

    def _dump_flow(self, value: Any) -> str:
        if self._text.lstrip().startswith("{"):
            return json.dumps(value)
        return yaml.safe_dump(
            [json.loads(json.dumps(value))], default_flow_style=True, sort_keys=False, width=2**20
        ).strip()[1:-1]

"""Extracts the files that are embedded in Kubernetes ConfigMaps."""

import re
from collections.abc import Iterable, Iterator

from ratelab import yaml_document
from ratelab.yaml_document import Map, Node, Seq, Text

_DOMAIN_KEY = re.compile(r"""^(\{\s*)?["']?domain["']? *:""", re.MULTILINE)


def is_resource(node: Node) -> bool:
    return isinstance(node, Map) and "kind" in node and "domain" not in node


def iterate_resources(nodes: Iterable[Node]) -> Iterator[Map]:
    """Yield each mapping in `nodes`, after the `items` of one that is a List."""
    for resource in (node for node in nodes if isinstance(node, Map)):
        if isinstance(items := resource.get("items"), Seq):
            yield from iterate_resources(items)
        yield resource


def extract_files(resources: Iterable[Node]) -> Iterator[Text]:
    """Yield the `data` values of each ConfigMap in `resources`."""
    for resource in iterate_resources(resources):
        if resource.get("kind") == "ConfigMap" and isinstance(data := resource.get("data"), Map):
            yield from (content for content in data.values() if isinstance(content, Text))


def extract_rule_files(resources: Iterable[Node]) -> list[Text]:
    return [content for content in extract_files(resources) if _DOMAIN_KEY.search(content)]


def parse_embedded(content: Text) -> list[Node]:
    """Parse an embedded file, keeping the manifest's line numbers."""
    source, _, line = content.where.rpartition(":")
    return yaml_document.parse_documents(str(content), source, int(line) + 1)

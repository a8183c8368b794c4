"""Reads rules from files, directories and Kubernetes manifests."""

from collections.abc import Iterable
from pathlib import Path

from ratelab import yaml_document
from ratelab.errors import InputError
from ratelab.rules import values
from ratelab.rules.grammar import parse_domain
from ratelab.rules.manifests import extract_rule_files, is_resource, parse_embedded
from ratelab.rules.portability import check_portable_yaml
from ratelab.rules.tree import RuleSet
from ratelab.rules.xds import convert_xds_config, find_xds_configs
from ratelab.yaml_document import Map, Node, Text

_BACKUP_SUFFIXES = ("~", "#", ".bak", ".backup", ".old", ".orig", ".rej", ".save", ".swo", ".swp", ".tmp")


def load_rules(paths: Iterable[Path], merge: bool = False, calendar_months: bool = False) -> RuleSet:
    """Load plain rule files, or directories of them, as the limiter does."""
    files = [file for path in paths for file in list_rule_files(path)]
    documents = (_get_file_document(yaml_document.read_documents(file), file) for file in files)
    return RuleSet((parse_domain(document, calendar_months) for document in documents), merge)


def is_backup_file(path: Path) -> bool:
    return path.name.lower().endswith(_BACKUP_SUFFIXES)


def list_rule_files(path: Path) -> list[Path]:
    """List `path` itself, or the files below it except hidden files and editor backups."""
    if not path.is_dir():
        return [path]
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}", "Check its permissions.") from None
    candidates = (entry for entry in entries if not is_backup_file(entry))
    return [
        file for entry in candidates if entry.is_file() or not entry.is_symlink() for file in list_rule_files(entry)
    ]


def read_rule_documents(path: Path) -> list[Map]:
    """Read the rule documents of a plain rule file, of the ConfigMaps in a manifest, or of xDS resources."""
    nodes = yaml_document.read_documents(path)
    if not any(map(is_resource, nodes)):
        xds_documents = [convert_xds_config(config, str(path)) for config in find_xds_configs(nodes)]
        return xds_documents or [_get_file_document(nodes, path)]
    documents = list(map(_get_embedded_document, extract_rule_files(nodes)))
    if not documents:
        raise InputError(path, "no ConfigMap in this manifest holds rules", "Under data, a rule file has a domain key.")
    return documents


def _get_file_document(nodes: list[Node], path: Path) -> Map:
    document = _get_rule_document(nodes, path)
    if path.is_file():  # a pipe cannot be read again
        check_portable_yaml(path.read_bytes(), str(path))
    return document


def _get_embedded_document(content: Text) -> Map:
    document = _get_rule_document(parse_embedded(content), content.where)
    source, line = yaml_document.split_location(content.where)
    check_portable_yaml(str(content), source, (line or 0) + 1)
    return document


def _get_rule_document(nodes: list[Node], source: object) -> Map:
    if not nodes:
        raise InputError(source, "is empty, so there is no domain", "Name one, as in domain: edge")
    if is_resource(nodes[0]):
        raise InputError(nodes[0].where, "is a Kubernetes manifest", "Give the limiter the file under its data key.")
    if len(nodes) > 1:
        cause = "a second document starts here, which envoyproxy/ratelimit would drop"
        raise InputError(nodes[1].where, cause, "Put each domain in a file of its own.")
    return values.require_mapping(nodes[0], "a rule file")

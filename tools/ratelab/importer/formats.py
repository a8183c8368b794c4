"""The result of `ratelab check` as JSON and as SARIF 2.1.0."""

from importlib import metadata
from pathlib import Path
from urllib.parse import quote

from ratelab.importer.linter import ConfigLinter
from ratelab.yaml_document import split_location

_Message = dict[str, str | int | None]


def build_json(linter: ConfigLinter) -> dict[str, list[_Message]]:
    return {
        "errors": [_build_message("invalid-input", item.location, item.cause, item.fix) for item in linter.errors],
        "warnings": [_build_message(*finding) for finding in linter.warnings],
        "not_checked": [
            _build_message("not-checked", target.location, target.description, reason)
            for target, reason in linter.omissions
        ],
    }


def build_sarif(linter: ConfigLinter) -> dict[str, object]:
    levels = {"errors": "error", "warnings": "warning", "not_checked": "note"}
    results = [
        {
            "ruleId": message["id"],
            "level": levels[section],
            "message": {"text": f"{message['cause']}. {message['fix']}".strip()},
            "locations": [{"physicalLocation": _build_location(Path(str(message["file"])), message["line"])}],
        }
        for section, messages in build_json(linter).items()
        for message in messages
    ]
    rules = [{"id": rule_id} for rule_id in dict.fromkeys(result["ruleId"] for result in results)]
    driver = {"name": "ratelab", "version": metadata.version("ratelab"), "rules": rules}
    return {"version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]}


def _build_message(message_id: str, location: str, cause: str, fix: str) -> _Message:
    path, line = split_location(location)
    return {"id": message_id, "file": path, "line": line, "cause": cause, "fix": fix}


def _build_location(path: Path, line: object) -> dict[str, object]:
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix())
    return {"artifactLocation": {"uri": uri}, **({"region": {"startLine": line}} if line else {})}

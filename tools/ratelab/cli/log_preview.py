"""`ratelab rules preview --log` and `ratelab rules suggest`."""

import json
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ratelab.cli.rule_diff import print_changes
from ratelab.cli.tables import print_table
from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.errors import InputError, require_writable
from ratelab.formatting import format_count, sanitize_text
from ratelab.logs.pseudonyms import Pseudonymizer
from ratelab.preview.inputs import PolicyFiles, load_log_inputs
from ratelab.preview.logs import LogPreview, preview_log
from ratelab.preview.suggest import ClientGoal, Suggestion, scale_rule, suggest_limits
from ratelab.report import log_preview
from ratelab.report.log_page import render_preview
from ratelab.report.rendering import PAGE, is_generated_page, replace_file
from ratelab.rules.editing import rewrite_limits
from ratelab.runner.flow import create_run_directory, require_empty_directory
from ratelab.scenario.candidate import read_candidate

_MAX_CLIENT_TABLES = 10


class _Output(NamedTuple):
    """`--out`, as a directory or as the file that the command is for."""

    directory: Path | None
    file: Path | None = None

    def get_report_path(self, name: str) -> Path:
        return self.file.with_suffix(".html") if self.file else create_run_directory(name, self.directory) / PAGE


def run_log_preview(args: Namespace) -> int:
    output = _validate_output(args.out, ".html")
    if not (rule_paths := [*args.paths, *(args.rules or ())]):
        raise InputError("--log", "needs the rules to preview", "Add --rules FILE.")
    if args.current_envoy and not args.envoy:
        raise InputError("--current-envoy", "needs the config to compare it with", "Add --envoy FILE.")
    files = [PolicyFiles(read_candidate(rule_paths).ruleset, args.envoy)]
    if args.current or args.current_envoy:
        files.append(PolicyFiles(read_candidate(args.current or rule_paths).ruleset, args.current_envoy or args.envoy))
    log, policies = load_log_inputs(args.log, args.log_format, _parse_renames(args.field), files)
    _publish_preview(preview_log(log, *policies), [], output.get_report_path("preview"), args)
    return 0


def run_suggest(args: Namespace) -> int:
    goal, output = ClientGoal.parse_text(args.max_limited_clients), _validate_output(args.out, ".yaml", ".yml")
    rules = read_candidate(args.rules)
    names = [path.name for path in rewrite_limits(rules.rules, rules.ruleset.rules)]
    if len(set(names)) < len(names) or (output.file and len(names) > 1):
        raise InputError("--rules", f"names {len(names)} files", "Give them distinct names, and --out a directory.")
    log, (current,) = load_log_inputs(
        args.log, args.log_format, _parse_renames(args.field), [PolicyFiles(rules.ruleset, args.envoy)]
    )
    suggestions = suggest_limits(log, current.policy, goal)
    limits = {suggestion.rule: suggestion.limit for suggestion in suggestions}
    new_rules = [scale_rule(rule, limit) if (limit := limits.get(rule)) else rule for rule in rules.ruleset.rules]
    report_path = output.get_report_path("suggest")
    contents = {
        output.file or report_path.with_name(path.name): content
        for path, content in rewrite_limits(rules.rules, new_rules).items()
    }
    with require_writable():
        for path, content in contents.items():
            path.write_bytes(content)
    # The figures come from the files as written.
    candidate = current._replace(policy=current.policy._replace(ruleset=read_candidate(contents).ruleset))
    preview = preview_log(log, candidate, current)
    preview.notes.extend(
        f"{rule.label} is unchanged: no limit meets the goal." for rule, limit in limits.items() if limit is None
    )
    _publish_preview(preview, suggestions, report_path, args, list(contents))
    return 0


def _parse_renames(texts: Sequence[str]) -> dict[str, str]:
    for text in (text for text in texts if not re.fullmatch(r".+=\s*[\w:.-]+", text)):
        raise InputError("--field", f"{text} is not NAME=HEADER", "Write it as --field user_id=x-user.")
    return {text.rpartition("=")[0]: text.rpartition("=")[2] for text in texts}


def _validate_output(path: Path | None, *suffixes: str) -> _Output:
    if not path or path.suffix.lower() not in suffixes:
        require_empty_directory(path)
        return _Output(path)
    for file in {path, path.with_suffix(".html")}:
        if file.exists() and not is_generated_page(file):
            raise InputError(file, "exists, and only a report is overwritten", "Change --out.")
    with require_writable():
        path.parent.mkdir(parents=True, exist_ok=True)
    return _Output(None, path)


def _publish_preview(
    preview: LogPreview,
    suggestions: Sequence[Suggestion],
    report_path: Path,
    args: Namespace,
    rule_paths: Sequence[Path] = (),
) -> None:
    pseudonymizer = Pseudonymizer()

    def format_client(client: str) -> str:
        key, separator, value = client.partition("=")
        return client if args.show_clients or not separator else f"{key}={pseudonymizer.hash_value(value)}"

    replace_file(report_path, render_preview(preview, suggestions, format_client))
    if args.json:
        paths = {"report": str(report_path)} | ({"rule_files": list(map(str, rule_paths))} if rule_paths else {})
        print(json.dumps(log_preview.serialize_preview(preview, suggestions, format_client) | paths, indent=2))
    else:
        _print_preview(preview)
        print_messages(stdout_console, "Rules", rule_paths)
        print_messages(stdout_console, "Report", [report_path])
    warnings = list(map(sanitize_text, log_preview.list_caveats(preview)))
    if count := preview.summary.unparsed_count:
        lines = map(str, preview.summary.unparsed_lines)
        warnings.append("\n  ".join([f"{format_count(count, 'line')} cannot be parsed:", *lines]))
    print_messages(stderr_console, "warning", warnings)
    print_messages(stderr_console, "note", preview.notes)


def _print_preview(preview: LogPreview) -> None:
    if preview.current:
        print_changes(preview.current.changes)
        stdout_console.print()
    stdout_console.print(log_preview.describe_log(preview.summary))
    stdout_console.print(f"{log_preview.format_headline(preview)}\n", style="bold")
    print_table(log_preview.build_rule_table(preview))
    limiting_rules = [rule for rule in preview.rules if rule.counts and rule.counts.limited_requests]
    for rule in limiting_rules[:_MAX_CLIENT_TABLES]:
        print_messages(stdout_console, sanitize_text(rule.rule.label), [log_preview.describe_rejections(rule)])
        print_table(log_preview.build_client_table(rule, str))

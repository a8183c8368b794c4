"""`ratelab init`."""

import shlex
from argparse import Namespace

from ratelab.cli.terminal import print_messages, stderr_console, stdout_console
from ratelab.importer.builder import ScenarioBuilder
from ratelab.importer.project import write_project_files
from ratelab.rules.findings import summarize_findings
from ratelab.scenario.loading import load_scenario

MAX_PRINTED_FINDINGS = 20


def init_project(args: Namespace) -> int:
    if args.rules or args.envoy:
        builder = ScenarioBuilder.load_files(args.rules, args.envoy, args.drop_filter)
    else:
        builder = ScenarioBuilder(load_scenario().rules)
    print_findings(builder)
    paths = write_project_files(builder, args.rules, args.out, args.envoy, args.drop_filter)
    stdout_console.print(f"Wrote {' and '.join(map(str, paths))}. Next: ratelab run {shlex.quote(str(paths[0]))}")
    return 0


def print_findings(builder: ScenarioBuilder) -> None:
    for label, findings, full_list in (
        ("warning", summarize_findings(builder.warnings), "ratelab check"),
        ("not verified", builder.omissions, "the scenario's left_out"),
    ):
        print_messages(stderr_console, label, findings[:MAX_PRINTED_FINDINGS])
        if len(findings) > MAX_PRINTED_FINDINGS:
            print_messages(
                stderr_console, label, [f"{len(findings) - MAX_PRINTED_FINDINGS:,} more, which {full_list} lists"]
            )

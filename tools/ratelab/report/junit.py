"""`junit.xml`: one suite for each run, with one case for each check and each limit."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ratelab.formatting import sanitize_text
from ratelab.report.messages import Badge, get_check_badge, get_limit_badge
from ratelab.report.run_tree import collect_failures, collect_runs
from ratelab.report.summary import describe_run, format_headline
from ratelab.storage.result import Result

_TAG_BY_SEVERITY = {"fail": "failure", "inconclusive": "error", "skipped": "skipped"}
_TAG_BY_TOTAL = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(result: Result) -> str:
    root = Element("testsuites", name=sanitize_text(result.scenario))
    for name, run in collect_runs(result).items():
        suite = _add_suite(root, name, run.engine, run.seconds)
        for check in run.checks:
            _add_case(suite, check.name, get_check_badge(check, run), check.detail, check.description)
        for limit in run.coverage:
            case_name = f"limit {limit.name}: {limit.quota}".removesuffix(": ")
            _add_case(suite, case_name, get_limit_badge(limit, run), limit.detail)
        lines = [format_headline(run), *describe_run(run), *run.findings]
        SubElement(suite, "system-out").text = "\n".join(map(sanitize_text, lines))
    for name, error in collect_failures(result).items():
        _add_case(_add_suite(root, name, result.engine, 0), "run", Badge("inconclusive", "not run"), error)
    for element in (root, *root):
        element.attrib |= {total: str(len(element.findall(f".//{tag}"))) for total, tag in _TAG_BY_TOTAL.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _add_suite(root: Element, run_name: str, engine: str, seconds: float) -> Element:
    name = ".".join(filter(None, [root.attrib["name"], sanitize_text(run_name)]))
    suite = SubElement(root, "testsuite", name=name, time=f"{seconds:.3f}")
    SubElement(SubElement(suite, "properties"), "property", name="engine", value=engine)
    return suite


def _add_case(suite: Element, name: str, badge: Badge, detail: str, description: str = "") -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=sanitize_text(name))
    message = sanitize_text(f"{badge.label}: {detail}")
    if tag := _TAG_BY_SEVERITY.get(badge.severity):
        SubElement(case, tag, message=message).text = f"To pass: {description}" if description else None
    else:
        SubElement(case, "system-out").text = f"{message}\n{description}".strip()

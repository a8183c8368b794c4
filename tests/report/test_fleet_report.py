"""The fleet reports: a row for each host, with its verdict and a link."""

import re

from ratelab.report.step_grades import write_step_report
from ratelab.storage.run_directory import StepResult


def build_steps(failed_number):
    return [
        StepResult(number=number, title="Title", observed="<b>7</b>", expected="3", ok=number != failed_number)
        for number in range(1, 9)
    ]


def test_step_report_has_a_row_for_each_lab_and_each_unreachable_host(tmp_path):
    results = {"desk01": build_steps(None), "desk02": build_steps(5)}
    html = write_step_report(results, {"desk03": "No route to host"}, tmp_path).read_text()
    rows = re.findall(r'(?s)<th scope="row">(?:<a href="#([\w-]+)">)?(\w+).*?class="badge \w+">([\w ]+)', html)
    assert rows == [("lab-1", "desk01", "pass"), ("lab-2", "desk02", "fail"), ("", "desk03", "not run")]
    assert '<section id="lab-2">' in html
    assert "1 of 3 labs passed" in html
    assert "&lt;b&gt;7&lt;/b&gt; (expected: 3)" in html

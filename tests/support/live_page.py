"""Starts `ratelab ui` as a process, and operates its page."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Locator, Page

FREE_RULE, PRO_RULE = "rules.0.descriptors.0.descriptors.0", "rules.0.descriptors.1.descriptors.0"
TIMEOUT_MILLIS = 120_000

# `ratelab ui` has no --set, so the launcher adds the overrides to every scenario that the process loads.
_LAUNCHER = """
import sys
from ratelab.cli import main
from ratelab.scenario import loading
load_scenario = loading.load_scenario
loading.load_scenario = lambda source=loading.DEFAULT_SCENARIO: load_scenario(source, {overrides!r})
sys.exit(main())
"""


@contextmanager
def start_live_page(
    directory: Path, *arguments: object, overrides: Sequence[str] = ()
) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Yield the process and its URL. Its lab is in `directory/home`, and its runs are in `directory/runs`."""
    command = [sys.executable, "-c", _LAUNCHER.format(overrides=list(overrides)), "ui", *map(str, arguments)]
    environment = os.environ | {"RATELAB_HOME": str(directory / "home")}
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            assert line, f"ratelab ui exited with status {process.wait()}"
            yield process, line.split()[-1]
        finally:
            process.terminate()


def fill_form(page: Page, form_id: str, **values: object) -> None:
    """Set the fields by name, in the order of the arguments."""
    form = page.locator(f"#{form_id}")
    for name, value in values.items():
        field = form.locator(f"[name={name}]")
        match field.first.evaluate("field => field.type"):
            case "radio":
                form.locator(f"[name={name}][value={value}]").check()
            case "select-one":
                field.select_option(str(value))
            case _:
                field.fill(str(value))


def submit_form(page: Page, form_id: str, **values: object) -> None:
    fill_form(page, form_id, **values)
    click_command(page.locator(f"#{form_id} .changes-lab").first)


def toggle_service(page: Page, name: str) -> None:
    click_command(page.locator(f"#switch-{name}"))


def click_command(button: Locator) -> None:
    """Return when the command has completed and the page shows its response."""
    button.click(timeout=TIMEOUT_MILLIS)
    button.page.evaluate(
        """() => new Promise(function poll(resolve) {
          document.body.classList.contains("pending") ? setTimeout(poll, 10, resolve) : resolve();
        })"""
    )

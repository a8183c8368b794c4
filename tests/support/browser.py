"""Headless Chromium from PATH."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

DESKTOP = {"width": 1200, "height": 900}
PHONE = {"width": 375, "height": 740}


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Slow to start, so share it among a module's tests. Only one instance can be open at a time."""
    executable = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        yield browser


@contextmanager
def open_page(browser: Browser, url: str, **context_options: Any) -> Iterator[Page]:
    """Fails on an uncaught script error, and on any request outside the page's origin."""
    origin = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"
    errors: list[object] = []
    request_urls: list[str] = []
    with browser.new_context(**{"viewport": DESKTOP, **context_options}) as context:
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("request", lambda request: request_urls.append(request.url))
        page = context.new_page()
        page.goto(url)
        yield page
    assert not errors
    assert not [request_url for request_url in request_urls if not request_url.startswith((origin, "data:"))]


def has_horizontal_overflow(page: Page) -> bool:
    return bool(page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth"))

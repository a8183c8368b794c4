import pytest
from playwright.sync_api import expect

from support.browser import launch_chromium
from support.live_page import TIMEOUT_MILLIS


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MILLIS)
    with launch_chromium() as browser:
        yield browser
    expect.set_options(timeout=None)

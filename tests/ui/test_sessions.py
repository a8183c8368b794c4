"""The start and the end of `ratelab ui`: on a temporary lab, with envoyproxy/ratelimit, and on an inventory's lab."""

import signal

import psutil
import pytest
from playwright.sync_api import expect

from ratelab.lab.location import LabLocation
from ratelab.provision import lifecycle
from ratelab.scenario.loading import load_scenario
from ratelab.ui.session import FREE_PLAY
from support import hosts
from support.browser import open_page
from support.command import find_processes
from support.labs import send_request
from support.limiter import avoid_window_boundary, get_upstream_command
from support.live_page import start_live_page, submit_form, toggle_service
from support.waiting import GENEROUS_TIMEOUTS, wait_until

pytestmark = pytest.mark.requires("chromium")


def list_workers(process):
    processes = psutil.process_iter(["ppid", "cmdline"])
    return [
        child
        for child in processes
        if child.info["ppid"] == process.pid and "ratelab.load" in (child.info["cmdline"] or ())
    ]


def expect_marks(page, **counts):
    for outcome, count in counts.items():
        expect(page.locator(f"#marks .{outcome}")).to_have_count(count)


def test_last_tab_stops_load_and_interrupt_removes_lab(browser, tmp_path):
    with start_live_page(tmp_path, overrides=GENEROUS_TIMEOUTS) as (process, url):
        lab = lifecycle.attach_labs(LabLocation(directory=next(tmp_path.glob("home/run-*/lab")))).labs[0]
        with open_page(browser, url) as page:
            submit_form(page, "traffic", shape="steady", rate=5, seconds=600)
            toggle_service(page, "redis")
            wait_until(lambda: list_workers(process))
        wait_until(lambda: lab.get_pids(lab.get_services("redis")[0]), timeout=120, interval=0.2)
        assert not list_workers(process)

        with open_page(browser, url) as page:
            submit_form(page, "policy", store="memory")
            expect(page.locator("#node-ratelimit")).to_contain_text("in memory")
            expect(page.locator("#node-redis")).to_have_count(0)
            submit_form(page, "traffic", shape="steady", rate=5, seconds=600)
            wait_until(lambda: list_workers(process))
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0
            expect(page.get_by_role("alert")).to_contain_text("no longer responds")
    wait_until(lambda: not find_processes("RATELAB_HOME", tmp_path / "home"))
    assert not list(tmp_path.glob("home/run-*"))


def test_upstream_engine_offers_only_its_features(browser, tmp_path):
    (binary,) = get_upstream_command()
    with (
        start_live_page(tmp_path, "--ratelimit", binary, overrides=GENEROUS_TIMEOUTS[:1]) as (_, url),
        open_page(browser, url) as page,
    ):
        expect(page.locator("#about")).to_contain_text("envoyproxy/ratelimit")
        for selector in ("[name=algorithm]", "[value=memory]", "[value=fallback]", "#run-token-bucket"):
            expect(page.locator(selector)).to_be_disabled()
        submit_form(page, "policy", window="90s")
        expect(page.locator(".field-error")).to_contain_text("Window: envoyproxy/ratelimit has no window of 90s")
        avoid_window_boundary(86400, 30)
        submit_form(page, "policy", window="1d", requests=4)
        submit_form(page, "traffic", requests=9)
        expect_marks(page, allowed=4, limited=5)
        for name in ("redis", "ratelimit", "ratelimit"):
            toggle_service(page, name)
        expect(page.get_by_role("alert")).to_contain_text("does not start without Redis")


@pytest.mark.skipif(bool(hosts.get_skip_reason()), reason=hosts.get_skip_reason() or "")
def test_inventory_lab_is_controlled_and_restored(browser, tmp_path):
    scenario = load_scenario(FREE_PLAY, [*GENEROUS_TIMEOUTS, "lab.limiters=1"])
    with hosts.start_network([hosts.DEBIAN_12]) as network:
        (machine,) = network.machines
        inventory = network.write_inventory(tmp_path / "inventory.ini", {"labs": [machine]})
        with lifecycle.provision_labs(scenario, LabLocation(inventory)) as fleet:
            with start_live_page(tmp_path, "-i", inventory) as (process, url), open_page(browser, url) as page:
                expect(page.locator("#about")).to_contain_text("free-play on host1")
                submit_form(page, "policy", algorithm="sliding_log", window="1d", requests=4, failure_mode="closed")
                submit_form(page, "traffic", requests=9)
                expect_marks(page, allowed=4, limited=5)
                expect(page.locator("#logs .DENY")).to_have_count(5)
                toggle_service(page, "redis")
                assert machine.run("systemctl is-active ratelab-redis || true").strip() != "active"
                submit_form(page, "traffic", requests=3)
                expect_marks(page, failed_closed=3)
                process.send_signal(signal.SIGINT)
                assert process.wait(300) == 0
            (lab,) = fleet.labs
            assert {lab.get_state(service) for service in lab.services} == {"running"}
            assert send_request(lab, plan="free", client="new").headers["x-ratelimit-remaining"] == "9"

"""The live page in Chromium. The tests share one `ratelab ui` and its lab, which is reset before each."""

import json
import re
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from ratelab.lab import faults, http
from ratelab.lab.location import LabLocation
from ratelab.lab.timing import wait_for_window
from ratelab.provision import lifecycle
from ratelab.storage.run_directory import ClockOffset
from support.browser import PHONE, has_horizontal_overflow, open_page
from support.live_page import (
    FREE_RULE,
    PRO_RULE,
    click_command,
    fill_form,
    start_live_page,
    submit_form,
    toggle_service,
)
from support.waiting import GENEROUS_TIMEOUTS, wait_until

pytestmark = pytest.mark.requires("chromium")

MARKUP = '<img src="data:," onerror="document.title = 1" id="injected">'
INITIAL_POLICY = {
    "limits": {
        FREE_RULE: {"algorithm": "sliding_log", "requests": 10, "window": "1d"},  # It has no window boundary.
        PRO_RULE: {"algorithm": "fixed_window", "requests": 100, "window": "1s"},
    },
    "store": "redis",
    "failure_mode": "open",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ui")


@pytest.fixture(scope="module")
def server(directory):
    with start_live_page(directory, overrides=GENEROUS_TIMEOUTS) as server:
        yield server


@pytest.fixture
def url(server):
    """The page's URL, with a reset free-play lab behind it."""
    _, url = server
    wait_until(lambda: not send_command(url, "stop").json()["guided_lab"], timeout=120, interval=0.2)
    scenario = http.fetch_url(f"{url}state", 30).json()["configuration"]["scenario"]
    assert send_command(url, "reset" if scenario == "free-play" else "free_play").json()["error"] == ""
    assert send_command(url, "policy", INITIAL_POLICY).json()["error"] == ""
    return url


@pytest.fixture
def page(browser, url):
    with open_page(browser, url) as page:
        expect(page.locator("#about")).to_contain_text("bundled limiter")
        yield page


@pytest.fixture
def lab(url, directory):
    """An independent client of the page's lab."""
    return lifecycle.attach_labs(LabLocation(directory=next(directory.glob("home/run-*/lab")))).labs[0]


def send_command(url, name, body=None, **headers):
    return http.send_request("POST", f"{url}commands/{name}", 120, json=body or {}, headers=headers)


def send_traffic(page, requests, **values):
    """Return the displayed counts that are not zero."""
    submit_form(page, "traffic", **values, requests=requests)
    expect(page.locator("#marks .outcome")).to_have_count(requests)
    return {
        tile.get_attribute("class"): int(tile.locator("dd").inner_text())
        for tile in page.locator("#counts div:not(.zero)").all()
    }


def expect_state(page, service, state):
    expect(page.locator(f"#node-{service} .state")).to_have_text(state)


def expect_field_error(page, form_id, name, message):
    expect(page.locator(f"#{form_id} .field-error")).to_contain_text(message)
    invalid_field = page.locator(f"#{form_id} [aria-invalid=true]")
    expect(invalid_field).to_have_attribute("name", name)
    expect(invalid_field).to_be_focused()


def test_limit_applies_to_each_client_and_appears_in_decision_logs(page):
    submit_form(page, "policy", requests=4)
    assert send_traffic(page, 30, clients=3) == {"allowed": 12, "limited": 18}
    expect(page.locator("#load")).to_have_text("30 sequential requests · free · 3 clients")
    expect(page.locator("#logs .ALLOW")).to_have_count(12)
    expect(page.locator("#logs .DENY")).to_have_count(18)
    expect(page.locator("#log-ratelimit-2")).to_contain_text('rule="edge.plan_free.client"')

    page.locator("#marks").press("End")
    expect(page.locator("#mark-details")).to_contain_text("Request 30: rate limited · free · client")
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#mark-details")).to_have_text(re.compile(r"Request 2: allowed .* envoy-b · 200: .* remaining"))
    page.locator("#mark-28").dispatch_event("click")  # A tap, which no hover precedes.
    expect(page.locator("#mark-details")).to_contain_text("envoy-a · 429: global limit · 0 remaining")


def test_failure_mode_applies_when_redis_is_stopped(page, lab):
    toggle_service(page, "redis")
    assert not lab.get_pids(lab.get_services("redis")[0])
    assert send_traffic(page, 5) == {"failed_open": 5}

    toggle_service(page, "envoy-b")  # The new failure mode must also reach a proxy that is stopped now.
    submit_form(page, "policy", failure_mode="closed")
    expect_state(page, "envoy-b", "stopped")
    toggle_service(page, "envoy-b")
    assert send_traffic(page, 6) == {"failed_closed": 6}
    expect(page.locator("#previous li").first).to_contain_text("5 failed open")


def test_fallback_keeps_failure_mode_visible(page):
    toggle_service(page, "redis")
    submit_form(page, "policy", requests=5, failure_mode="closed", store="fallback")
    expect_state(page, "redis", "stopped")
    assert send_traffic(page, 30) == {"allowed": 10, "limited": 20}
    for name in ("ratelimit", "ratelimit-2"):
        toggle_service(page, name)
    page.reload()
    expect(page.get_by_label("Redis + fallback")).to_be_checked()
    expect(page.get_by_label("Fail closed")).to_be_checked()
    assert send_traffic(page, 4) == {"failed_closed": 4}


def test_requests_to_stopped_proxies_are_errors(page):
    for name in ("envoy-a", "envoy-b"):
        toggle_service(page, name)
    assert send_traffic(page, 30) == {"error": 30}
    expect(page.locator("#error")).to_be_hidden()


def test_keyboard_toggles_one_limiter_and_diagram_shows_external_fault(page, lab):
    page.locator("#switch-ratelimit").press("Space")
    expect_state(page, "ratelimit", "stopped")
    assert [lab.get_state(limiter) for limiter in lab.get_services("ratelimit")] == ["stopped", "running"]
    page.keyboard.press("Space")
    expect_state(page, "ratelimit", "running")

    faults.apply_fault(lab, "freeze", "envoy-a")
    expect_state(page, "envoy-a", "frozen")
    toggle_service(page, "envoy-a")
    expect_state(page, "envoy-a", "running")


def test_raised_limit_explains_counted_rejections(page):
    wait_for_window(86400, 30, ClockOffset(0, 0))
    submit_form(page, "policy", algorithm="fixed_window")
    assert send_traffic(page, 30) == {"allowed": 10, "limited": 20}
    submit_form(page, "policy", requests=20)
    assert send_traffic(page, 5) == {"limited": 5}
    expect(page.locator("#notice")).to_contain_text("rose from 10 to 20, but a fixed window also counts rejected")
    click_command(page.get_by_role("button", name="Reset"))
    expect(page.locator("#notice")).to_be_hidden()


def test_validation_error_names_and_highlights_visible_field(page):
    for value in ("-1", "ten"):
        submit_form(page, "policy", requests=value)
        expect_field_error(page, "policy", "requests", f"Limit: '{value}' is invalid; expected an integer from 0 to")
    submit_form(page, "policy", requests=3, window="soon", rule=PRO_RULE)
    expect_field_error(page, "policy", "window", "Window: soon is not a duration")
    expect(page.locator("[name=rule]")).to_have_value(FREE_RULE)
    submit_form(page, "policy", window="1h", algorithm="token_bucket", burst=0)
    expect_field_error(page, "policy", "burst", "Burst: '0' is invalid")
    submit_form(page, "traffic", shape="steady", rate=1_000_000)
    expect_field_error(page, "traffic", "rate", "Rate /s: '1000000' is invalid; expected an integer from 1 to 10000.")

    submit_form(page, "policy", algorithm="sliding_log", requests=0)  # The invalid Burst is now hidden.
    expect(page.locator("[name=apply]")).to_have_text("Applied")
    expect(page.locator("#policy .field-error, #policy [aria-invalid]")).to_have_count(0)
    expect(page.get_by_text("A limit of 0 rejects every request.")).to_be_visible()
    assert send_traffic(page, 3, shape="sequential") == {"limited": 3}


def test_edits_survive_rule_selection_and_apply_together(page, lab):
    fill_form(page, "policy", requests=7, failure_mode="closed", rule=PRO_RULE)
    expect(page.get_by_label("Fail closed")).to_be_checked()
    expect(page.locator("#edits-hint")).to_contain_text("plan=free")
    submit_form(page, "policy", requests=8, window="1m")
    listing = http.fetch_url(f"{lab.get_url(lab.get_services('ratelimit')[0], 'debug')}/rlconfig", 30).text
    assert re.findall(r"edge.plan_(\w+).client: .*requests_per_unit=(\d+)", listing) == [("free", "7"), ("pro", "8")]

    submit_form(page, "policy", window="60s")  # An equivalent value changes nothing in the lab.
    expect(page.locator("[name=apply]")).to_have_text("Applied")
    expect(page.locator("[name=window]")).to_have_value("1m")


def test_chart_labels_overlapping_faults_in_every_tab(browser, url, page):
    with open_page(browser, url, viewport=PHONE, color_scheme="dark") as phone:
        submit_form(page, "traffic", shape="steady", traffic_class="pro", rate=20, seconds=600)
        expect(page.locator("#chart .u-legend")).to_contain_text("allowed")
        page.reload()
        for name in ("envoy-a", "redis"):
            toggle_service(phone, name)
        for tab in (page, phone):
            expect(tab.locator("#load")).to_have_text("20/s for 600 s · pro · 1 client")
            expect(tab.locator(".fault-labels span")).to_have_text(["envoy-a stopped", "redis stopped"])
            expect(tab.locator("#chart .u-legend")).to_contain_text("error")
            assert not has_horizontal_overflow(tab)


def test_markup_is_displayed_as_text(page, url):
    state = http.fetch_url(f"{url}state", 30).json()
    state["error"] = state["activity"] = state["cards"]["fail-open"]["description"] = MARKUP
    state["configuration"] |= {"scenario": MARKUP, "classes": {MARKUP: {"request": MARKUP}}}
    state["notice"] = {"text": MARKUP}
    state["decisions"]["ratelimit"] = [{"decision": "DENY", "time": 0, "fields": MARKUP}]
    page.route("**/state", lambda route: route.fulfill(json=state))
    for element_id in ("error", "activity", "about", "card-fail-open", "class-hint", "notice", "logs"):
        expect(page.locator(f"#{element_id}")).to_contain_text(MARKUP)
    assert not page.locator("#injected").count()
    page.unroute_all(behavior="ignoreErrors")


def test_requests_need_token_origin_and_host(server):
    process, url = server
    root = url.rsplit("/", 2)[0]
    responses = [
        http.send_request("GET", f"{root}/", 30),
        send_command(f"{root}/", "dismiss"),
        send_command(f"{url[:-2]}/", "dismiss"),
        send_command(url, "dismiss", Origin="http://127.0.0.1:1"),
        send_command(url, "dismiss", Host="example.com"),
        http.send_request("GET", f"{url}state", 30, headers={"Host": "example.com"}),
    ]
    assert {response.status_code for response in responses} == {403}
    assert http.send_request("POST", f"{url}commands/dismiss", 30, data="{}").status_code == 415
    assert send_command(url, "dismiss", Origin=root).status_code == 200
    sockets = psutil.Process(process.pid).net_connections()
    assert {socket.laddr for socket in sockets if socket.status == "LISTEN"} == {("127.0.0.1", urlsplit(url).port)}


def test_guided_lab_shows_expected_and_observed_values(page, url, directory):
    name = "fail-closed"  # Its result does not depend on a window boundary.
    card = page.locator(f"#card-{name}")
    expect(card.locator(".expected li")).to_have_text(["failed closed 30"])
    card.get_by_role("button", name="Run").dblclick()
    expect(card).to_have_class("card running")
    expect(page.locator("#error")).to_be_hidden()
    assert send_command(url, "reset").json()["error"].startswith(f"{name}: is running")
    expect(card.locator(".badge")).to_be_visible()
    expect(page.locator("#error")).to_be_hidden()

    result = json.loads((directory / "runs" / name / "latest/result.json").read_text())
    assert (card.locator(".badge").inner_text(), result["verdict"]) == ("pass", "pass"), card.inner_text()
    rows = [row.locator("td").all_inner_texts() for row in card.locator("tbody tr").all()]
    assert rows == [[row["expected"], row["observed"]] for row in result["expectations"]]
    expect(page.locator("#counts div.failed_closed dd")).to_have_text("30")
    expect(page.get_by_label("Fail closed")).to_be_checked()
    with page.expect_popup() as popup:
        card.get_by_role("link", name="Open the report").click()
    expect(popup.value).to_have_title(re.compile(name))


def test_unexpected_errors_are_shown_and_server_continues(page, url, directory):
    (directory / "runs").mkdir(exist_ok=True)
    # The name is too long to be resolved, which raises an OSError that no handler anticipates.
    (link := directory / "runs/shared-counter").symlink_to("x" * 300)
    page.locator("#run-shared-counter").click()
    expect(page.get_by_role("alert")).to_contain_text("Unexpected OSError")
    assert link.is_symlink()
    click_command(page.get_by_role("button", name="Dismiss"))
    expect(page.locator("#error")).to_be_hidden()

    nested_json = "[" * 50_000  # It exceeds the recursion limit in the request handler.
    http.send_request(
        "POST", f"{url}commands/policy", 30, data=nested_json, headers={"Content-Type": "application/json"}
    )
    expect(page.get_by_role("alert")).to_contain_text("Unexpected RecursionError")


def test_the_fault_form_partitions_one_link_and_flaps_until_repaired(page):
    submit_form(page, "fault", fault_action="partition", fault_target="ratelimit-1", **{"from": "envoy-a"})
    expect(page.locator("#node-ratelimit .state")).to_have_text("partitioned")
    submit_form(page, "fault", fault_action="flap", fault_target="redis")
    expect(page.locator("#error")).to_contain_text("flap needs every")
    submit_form(page, "fault", every="10m")
    expect(page.locator("#node-redis .state")).to_have_text("stopped")
    click_command(page.locator("[data-command=repair]"))
    expect(page.locator(".node:not(.load):not(.running)")).to_have_count(0)

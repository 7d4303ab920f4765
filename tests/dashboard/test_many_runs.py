"""Finding runs among many and acting on them, and the pages of the backlog and the schedules."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from asyncflow import Limit, Machine, Runtime, Schedule, child, wait
from asyncflow.dashboard import Dashboard
from asyncflow.inspection.inspector import Inspector
from tests.dashboard.browser import OFF_SCREEN, in_browser, open_page, press, served, tab_to

MARKUP = "<img src=x onerror=alert(1)>&a=%"
ERRORS = ["the vendor is down", "the vendor is down", "order {} is late", "order {} has " + MARKUP]


@pytest.fixture
def mended():
    return set()


@pytest.fixture
async def runtime(mended, tmp_path):
    order, seat, report = Machine("order"), Machine("seat"), Machine("report")

    @order.state
    async def place(trouble: str) -> None:
        if trouble == "wait":
            await child(order, "", id="offspring")
            await wait("go")
        if trouble and trouble not in mended:
            raise OSError(trouble)

    @seat.state(limits=[Limit("chairs", at_once=1)])
    async def sit(_) -> None:
        await asyncio.Event().wait()

    @report.state
    async def write(_) -> None: ...

    yearly, store = Schedule(report, "0 0 1 1 *", name="yearly"), f"sqlite:///{tmp_path}/runs.db"
    async with Runtime(order, seat, report, store=store, grace=0, schedules=[yearly]) as runtime:
        yield runtime


async def fail(runtime, count, prefix="order"):
    async def one(number):
        labels = {"tenant": MARKUP if number % 8 == 0 else "plain"}
        run = await runtime.start("order", ERRORS[number % 4].format(number), f"{prefix}-{number}", labels=labels)
        await run.until_waiting()

    await asyncio.gather(*map(one, range(count)))


async def queue_for_a_chair(runtime):
    for id in "first", "second":
        run = await runtime.start("seat", id=id, priority=3, labels={"row": "7"})
    await run.until_waiting()


async def order_for(http, action, **filters):
    return {"action": action, "filters": filters, "counted": (await http.get("api/selection", params=filters)).json()}


@pytest.mark.parametrize(
    "filters",
    [{}, {"machine": " ", "error": "", "label": []}, {"status": "failed", "lable": ["a=b"]}, {"label": ["tenant"]}],
)
async def test_an_action_with_no_filter_or_a_bad_one_changes_nothing(runtime, http, filters):
    await fail(runtime, 2)
    order = await order_for(http, "delete", status="failed") | {"filters": filters}
    assert (await http.get("api/selection", params=filters)).status_code == 400
    assert (await http.post("api/bulk", json=order)).status_code == 400
    assert await runtime.count() == 2


async def test_no_form_or_other_site_acts_on_many(runtime, http):
    await fail(runtime, 2)
    order = await order_for(http, "delete", status="failed")
    assert (await http.post("api/bulk", json=order, headers={"origin": "http://other.test"})).status_code == 403
    assert (await http.post("api/bulk", content=json.dumps(order))).status_code == 415
    assert await runtime.count() == 2


@pytest.mark.parametrize(
    ("filters", "kept"),
    [({"status": "failed"}, {"newer-0", "older", "offspring"}), ({"machine": "order"}, {"newer-0"})],
)
async def test_only_what_was_counted_is_deleted(runtime, http, filters, kept):
    await (older := await runtime.start("order", "wait", "older")).until_waiting()
    await fail(runtime, 2)
    order = await order_for(http, "delete", **filters)
    await older.signal("go")
    await asyncio.gather(older.result(), fail(runtime, 1, "newer"), return_exceptions=True)
    await http.post("api/bulk", json=order)
    assert {info.id async for info in runtime.runs()} == kept


async def test_a_reader_who_leaves_stops_the_work_between_two_steps(runtime, http):
    await fail(runtime, 1100)
    unsent, has_left = [json.dumps(await order_for(http, "delete", status="failed")).encode()], asyncio.Event()

    async def receive():
        if unsent:
            return {"type": "http.request", "body": unsent.pop()}
        await has_left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if message.get("body"):
            has_left.set()

    headers = [(b"content-type", b"application/json")]
    await Dashboard(runtime)({"type": "http", "method": "POST", "path": "/api/bulk", "headers": headers}, receive, send)
    assert await runtime.count() in (600, 100)


async def test_a_report_names_the_limit_and_its_holders(runtime):
    await queue_for_a_chair(runtime)
    report = await Inspector(runtime).report("second")  # which `asyncflow show` prints
    assert report.reason == "sit waits for the limit 'chairs', which is held by 'first'"
    assert (report.graph[0].status, report.labels, report.priority) == ("waiting", {"row": "7"}, 3)


async def a_group_leads_to_its_runs_and_they_are_retried(page, address, runtime, mended):
    await page.goto(address)
    await page.get_by_role("link", name="failed 60").wait_for()
    await expect(page.get_by_role("button", name="Delete all")).to_have_count(0)
    await page.get_by_role("link", name="failed 60").click()
    groups = page.get_by_label("By error")
    await expect(groups.locator("td.number")).to_have_text(["30", "15", "15"])
    await groups.get_by_role("link", name=f"OSError: order … has {MARKUP}").click()
    await expect(page.get_by_role("heading", name="15 failed runs")).to_be_visible()
    await page.go_back()
    await groups.get_by_role("link", name="the vendor is down").click()
    await expect(page.get_by_role("heading", name="30 failed runs")).to_be_visible()

    mended.add("the vendor is down")
    await tab_to(page, page.get_by_role("button", name="Retry all"))
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog", name="Retry 30 runs?")).to_be_visible()
    await tab_to(page, page.get_by_role("button", name="Retry 30 runs"))
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog", name="Finished")).to_contain_text("30 runs queued to retry.")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name="Retry all")).to_be_focused()
    assert await runtime.count(status="failed") == 30


async def filters_add_up_and_what_is_left_is_listed(page, address):
    await page.goto(f"{address}/#run=live")
    await page.get_by_role("link", name="Filter or act on them").click()
    await expect(page.locator("td.id")).to_have_text(["offspring"])
    await page.get_by_role("link", name="Parent live remove").click()
    await expect(page.get_by_label("Parent", exact=True)).to_have_value("")
    await page.get_by_label("Label").fill(f"tenant={MARKUP}")
    await page.get_by_label("Updated until").fill("2001-01-01T00:00")
    await press(page, "Filter")
    await expect(page.get_by_text("No run fits these filters.")).to_be_visible()
    await page.reload()
    await page.get_by_role("link", name=re.compile("^Updated until")).click()
    await expect(page.locator("td.tags")).to_have_text([f"tenant={MARKUP}"] * 10)

    await press(page, "Delete all")
    await page.route("**/api/bulk", lambda route: route.fulfill(status=403, body="Look only."), times=1)
    await press(page, "Delete 10 runs")
    await expect(page.get_by_role("dialog", name="Delete 10 runs?")).to_contain_text("Look only.")
    await page.get_by_role("button", name="Delete 10 runs").dblclick()
    dialog = page.get_by_role("dialog", name="Finished, but 2 runs were left")
    await expect(dialog.get_by_role("listitem").get_by_role("link")).to_have_text(["offspring", "live"])
    await expect(dialog).to_contain_text("run 'live' cannot be deleted: it is waiting")
    await press(page, "Close")
    await expect(page.locator("td.id")).to_have_text(["offspring", "live"])

    await page.goto(f"{address}/#run=order-2")
    await press(page, "Delete")
    await press(page, "Delete the run")
    await expect(page.get_by_role("link", name="failed 29")).to_be_visible()


async def a_queue_leads_to_its_holder(page, address):
    await page.goto(f"{address}/#run=second")
    await expect(page.locator(".heading")).to_contain_text(re.compile("priority 3.*row=7"))
    await page.get_by_label("Reason").get_by_role("link", name="first").click()
    await expect(page.locator("h1")).to_have_text("first")
    await page.get_by_role("link", name="Backlog").click()
    await expect(page.get_by_label("Limits").locator("td")).to_have_text(["chairs", "1", "1", "1", "\u2013", "\u2013"])
    await expect(page.get_by_label("Machines").get_by_role("row", name="unhosted")).to_contain_text("none")
    await expect(page.get_by_label("Workers")).to_contain_text("order, report, seat")


async def a_schedule_is_steered(page):
    await page.get_by_role("link", name="Schedules").click()
    for button, verb, outcome in [
        ("Pause", "Pause the schedule", "paused"),
        ("Trigger", "Start a run", "yearly@triggered"),
        ("Resume", "Resume the schedule", "active"),
    ]:
        await press(page, button)
        await press(page, verb)
        await expect(page.locator("tbody")).to_contain_text(outcome)


async def nothing_is_off_a_phone(page, address):
    await page.set_viewport_size({"width": 320, "height": 640})
    for place, part in ("page=backlog", ".workers"), ("page=schedules", ".schedules"), ("status=failed", ".groups"):
        await page.goto(f"{address}/#{place}")
        await expect(page.locator(part)).to_be_visible()
        assert await page.evaluate(OFF_SCREEN) == []
    await press(page, "Filters")
    await expect(page.get_by_label("Updated since")).to_be_visible()
    assert await page.evaluate(OFF_SCREEN) == []


@in_browser
async def test_a_night_on_call(runtime, mended):
    """Its parts share a browser and a store, which take longer to start than they do to run."""
    await fail(runtime, 60)
    await (await runtime.start("order", "wait", "live", labels={"tenant": MARKUP})).until_waiting()
    await queue_for_a_chair(runtime)
    await runtime.start("unhosted")
    async with served(Dashboard(runtime)) as address, open_page() as page:
        await a_group_leads_to_its_runs_and_they_are_retried(page, address, runtime, mended)
        await filters_add_up_and_what_is_left_is_listed(page, address)
        await a_queue_leads_to_its_holder(page, address)
        await a_schedule_is_steered(page)
        await nothing_is_off_a_phone(page, address)

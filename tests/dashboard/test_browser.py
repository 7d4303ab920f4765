import json
import re

import pytest
from playwright.async_api import expect

from asyncflow import RunFailed
from tests.cli.flows import NASTY
from tests.cli.terminal import ORDER, Terminal
from tests.dashboard.browser import OFF_SCREEN, in_browser, open_page, press, served, tab_to
from tests.dashboard.machines import budding, echo, failed_catalogue, failing, lossy, wide


@pytest.fixture
async def address(host):
    async with served(host) as root:
        yield f"{root}/ops/flows"


@in_browser
async def test_the_saga_from_start_to_retry(tmp_path):
    async with open_page() as page:
        with Terminal(tmp_path) as terminal:
            terminal.copy_saga()
            terminal.break_saga()
            terminal("start", "saga", "--id", "order-1", "--input", ORDER)
            worker, dashboard = terminal.spawn("worker", "saga"), terminal.spawn("dashboard", "--port", "0", "--json")
            dashboard.says("\n")
            await page.goto(json.loads(dashboard.output())["url"])
            await page.get_by_role("link", name="order-1").click()
            link = page.url
            # To a browser, localhost is another site than 127.0.0.1.
            await page.route(
                "http://localhost/chat",
                lambda route: route.fulfill(content_type="text/html", body=f'<a href="{link}">see</a>'),
            )
            await page.goto("http://localhost/chat")
            await page.get_by_role("link", name="see").click()
            await expect(page.get_by_label("Reason")).to_contain_text("waits for the event 'approval'")
            assert "token" not in page.url

            await press(page, "Signal")
            await expect(page.get_by_role("combobox", name="Event")).to_have_value("approval")
            await expect(page.get_by_role("dialog")).to_contain_text("The run expects bool.")
            await page.get_by_label("Value, as JSON").fill("yes")
            await press(page, "Send")
            await expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
            await page.get_by_label("Value, as JSON").fill("true")
            await press(page, "Send")
            await expect(page.get_by_text("Traceback (most recent call last)").first).to_be_visible()
            await expect(page.get_by_label("Errors")).to_contain_text("{order.prise}")

            assert worker.stop() == 0
            terminal.fix_saga()
            fixed = terminal.spawn("worker", "saga")
            await press(page, "Retry")
            await press(page, "Retry what failed")
            await expect(page.locator(".headline .badge")).to_have_text("completed")
            await expect(page.get_by_label("Values")).to_contain_text('"shipped"')
            assert "sent a receipt" in fixed.output() and "charged" not in fixed.output()

            assert dashboard.stop() == 0 and dashboard.output().count("\n") == 1
            await expect(page.get_by_role("status")).to_contain_text("The server does not answer. This page is from")


@in_browser
async def test_mounted_under_a_prefix(runtime, address):
    await (await runtime.start(wide, 1200, id="broad")).until_waiting()
    with pytest.raises(RunFailed):
        await runtime.run(failing, NASTY, id=NASTY)
    async with open_page() as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        await page.goto(address)
        await expect(page.locator("td.id")).to_have_count(2)
        await page.get_by_role("link", name="failed 1", exact=True).click()
        await expect(page.locator("td.id")).to_have_count(1)

        await page.locator("td.id a").click()
        await expect(page.locator("h1")).to_contain_text(r"<img src=x onerror=alert(1)>\x1b[2J\x9b\u202e")
        for part in "Reason", "Errors", "Values", "History":
            await expect(page.get_by_label(part)).to_contain_text("<img src=x")
        await expect(page.locator("main img")).to_have_count(0)

        await page.get_by_role("link", name="Runs").click()
        await page.get_by_label("Machine").fill("wide")
        await press(page, "Filter")
        await expect(page.locator("td.id")).to_have_text(["broad"])
        await page.locator("td.id a").click()
        await expect(page.get_by_label("Graph")).to_contain_text("1,199 of 1,200")
        await expect(page.get_by_label("Timeline")).to_contain_text("wait go")

        newest = page.get_by_label("History").locator("td").first
        seq = int(await newest.inner_text())
        await press(page, "Older")
        await expect(newest).to_have_text(str(seq - 25))
        await page.get_by_label("Go to event").fill("1")
        await page.keyboard.press("Enter")
        await expect(page.locator(".kind")).to_have_text(["started"])
        await press(page, "Newer")
        await expect(newest).to_have_text("26")

        await press(page, "Cancel")
        await press(page, "Cancel the run")
        await expect(page.locator(".headline .badge")).to_have_text("cancelled")
        assert all(url.startswith(address) for url in requested)


async def back_returns_to_the_same_place(page, address):
    await page.goto(address)
    await page.get_by_role("link", name="echo-5", exact=True).focus()
    top = await page.evaluate("scrollY")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("History")).to_contain_text("closed")
    await page.go_back()
    await expect(page.get_by_role("link", name="echo-5", exact=True)).to_be_focused()
    assert await page.evaluate("scrollY") == top > 500


async def failed_branches_are_a_table(page, address):
    await page.goto(f"{address}/#run=docs")
    errors, history = page.get_by_label("Errors"), page.get_by_label("History")
    await expect(errors).to_contain_text("1 to 25 of 30")
    await expect(errors.get_by_role("row").filter(has_text='"sku": "<b>2",')).to_contain_text("<b>2 has no title")
    await tab_to(page, errors.get_by_role("button", name="Next"))
    await page.keyboard.press("Enter")
    await expect(errors.locator("tbody tr")).to_have_count(5)
    await expect(errors.get_by_role("button", name="Next")).to_be_focused()

    await history.get_by_label("Kind").select_option("retrying")
    await history.get_by_label("State").fill("publish_all/fork:publish#0/4")
    await page.keyboard.press("Enter")
    await expect(history.locator("tbody tr")).to_have_text([re.compile("retrying.*/4/upload#0.*a hiccup")])


async def focus_and_selection_outlast_growth(page, address, runtime):
    await page.goto(f"{address}/#run=buds")
    await tab_to(page, page.get_by_label("Graph").get_by_role("button", name="bud1"))
    await page.keyboard.press("Enter")
    await (run := await runtime.get("buds")).signal("more")
    await expect(page.get_by_role("button", pressed=True)).to_contain_text("8 of 8")
    await expect(page.get_by_label("Values").locator(".value").first).to_have_text(re.compile("^bud1.*Rewind101$"))

    await run.until_waiting()
    link, took = (
        page.get_by_label("Timeline").get_by_role("link").last,
        page.get_by_label("Timeline").locator("header small"),
    )
    await expect(page.get_by_label("Timeline")).to_contain_text("wait never")
    await link.focus()
    await expect(took).not_to_have_text(await took.inner_text())
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("shoot")


async def a_mistyped_signal_is_questioned(page, address):
    await page.goto(f"{address}/#run=asks")
    await press(page, "Signal")
    await page.get_by_role("combobox", name="Event").fill("aproval")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("nothing in run 'asks' waits for the event 'aproval'")
    await page.get_by_label("Send it anyway").check()
    await press(page, "Send")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await expect(page.get_by_label("Reason")).to_contain_text("nothing has consumed the signal 'aproval'")


async def a_cancel_that_does_not_end_can_be_forced(page, address):
    await page.goto(f"{address}/#run=buds")
    await press(page, "Cancel")
    await press(page, "Cancel the run")
    await expect(page.locator(".headline .badge")).to_have_text(["waiting", "cancel requested"])
    await press(page, "Force cancel")
    await press(page, "End the run")
    await expect(page.locator(".headline .badge")).to_have_text(["cancelled"])


async def a_frozen_server_is_noticed(page, address):
    await page.clock.install()
    await page.route("**/api/runs?*", lambda route: None)
    async with page.expect_request("**/api/runs?*"):
        await page.goto(f"{address}/#status=waiting")
    await page.clock.fast_forward(5000)
    await expect(page.get_by_role("status")).to_have_text("The server is slow to answer.")


async def nothing_is_off_a_phone(page, address):
    await page.set_viewport_size({"width": 360, "height": 740})
    for place, part in ("status=failed", "td.id"), ("run=docs", ".kind"):
        await page.goto(f"{address}/#{place}")
        await expect(page.locator(part).first).to_be_visible()
        assert await page.evaluate(OFF_SCREEN) == []


@in_browser
async def test_a_tour_by_keyboard_and_on_a_phone(runtime, address):
    """Its parts share a browser and a store, which take longer to start than they do to run."""
    for number in range(45):
        await runtime.run(echo, number, id=f"echo-{number}")
    await failed_catalogue(runtime, 90, "docs")
    await (await runtime.start(budding, id="buds")).until_waiting()
    await (await runtime.start(lossy, "right", id="asks")).until_waiting()
    async with open_page() as page:
        await back_returns_to_the_same_place(page, address)
        await failed_branches_are_a_table(page, address)
        await focus_and_selection_outlast_growth(page, address, runtime)
        await a_mistyped_signal_is_questioned(page, address)
        await a_cancel_that_does_not_end_can_be_forced(page, address)
        await nothing_is_off_a_phone(page, address)
        await a_frozen_server_is_noticed(page, address)

import asyncio
import json
import socket

import pytest
import uvicorn
from playwright.async_api import expect

from asyncflow import RunFailed
from tests.cli.flows import NASTY
from tests.cli.terminal import ORDER, Terminal
from tests.dashboard.browser import in_browser, open_page
from tests.dashboard.machines import failing, wide


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


@pytest.fixture
async def address(host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(host, ws="none", lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/ops/flows"
        server.should_exit = True
        await serving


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
            await expect(page.get_by_label("Reason")).to_contain_text("waits for the event 'approval'")
            assert "token" not in page.url

            await press(page, "Signal")
            await expect(page.get_by_role("combobox", name="Event")).to_have_value("approval")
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
            await expect(page.get_by_role("status")).to_have_text("The server does not answer.")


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
        await page.get_by_role("link", name="failed").click()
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

        await press(page, "Cancel")
        await press(page, "Cancel the run")
        await expect(page.locator(".headline .badge")).to_have_text("cancelled")
        assert all(url.startswith(address) for url in requested)

import asyncio
import contextlib
import os
import shutil
import socket

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

in_browser = pytest.mark.asyncio(loop_factories=["asyncio"])

OFF_SCREEN = """() => [...document.querySelectorAll("td, .badge, summary, input, select, button, nav a")]
    .filter((each) => each.getBoundingClientRect().right > innerWidth).map((each) => each.outerHTML)"""

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.asynccontextmanager
async def open_page():
    """A page in headless Chromium. A script error, an alert or a breach of the page's policy fails the test."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        reason = "no chromium on PATH; install it, for example with `apt-get install chromium`"
        (pytest.fail if os.environ.get("ASYNCFLOW_TEST_NO_SKIP") else pytest.skip)(reason)
    expect.set_options(timeout=20_000)
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = await browser.new_page(locale="en-GB")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        try:
            yield page
        finally:
            await browser.close()
    assert not faults


@contextlib.asynccontextmanager
async def served(app):
    """Gives the address of an ASGI app on a port of its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        serving = asyncio.create_task((server := uvicorn.Server(config)).serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def tab_to(page, locator):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await locator.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"the keyboard does not reach {locator}")

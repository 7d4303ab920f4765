import re
import sys

import httpx
import pytest
from playwright.async_api import expect

from tests.cli.terminal import EXAMPLES, Terminal
from tests.dashboard.browser import in_browser, open_page


@pytest.fixture
def serve(tmp_path):
    def serve():
        options = "--app-dir", EXAMPLES, "--port", "0", "--timeout-graceful-shutdown", "2"
        process = terminal.spawn("service:app", *options, command=[sys.executable, "-m", "uvicorn"])
        process.says("Press CTRL+C")
        return process, re.search(r"http://\S+", process.output())[0]

    with Terminal(tmp_path) as terminal:
        yield serve


def test_an_export_survives_a_restart(serve):
    process, address = serve()
    with httpx.Client(base_url=address, trust_env=False, timeout=30) as http:

        def start(pages):
            return http.post("/exports", json={"pages": pages}, headers={"idempotency-key": "a"})

        assert start(3).json() == start(3).json() == {"id": "a"}
        assert (start(4).status_code, start(0).status_code) == (409, 422)
        assert http.get("/exports/nobody/progress").status_code == 404
        assert http.get("/dashboard/api/run?id=a").json()["machine"] == "export"
        with http.stream("GET", "/exports/a/progress") as stream:
            assert 'data: {"done": 3, "of": 3}' in stream.iter_lines()
    process.stop()

    with httpx.Client(base_url=serve()[1], trust_env=False, timeout=30) as http:
        assert http.post("/exports/a/approval", json={"approved": True}).status_code == 202
        assert http.get("/exports/a/progress", headers={"last-event-id": "2"}).text == (
            'id: 3\ndata: {"done": 3, "of": 3}\n\n'
            'event: end\ndata: {"status": "completed", "result": "published 3 pages"}\n\n'
        )


@in_browser
async def test_the_page_follows_and_approves(serve):
    async with open_page() as page:
        process, address = serve()
        await page.goto(address)
        await page.get_by_role("button", name="Export").click()
        await page.wait_for_url("**/#*")
        await page.reload()
        await page.get_by_role("button", name="Approve").click()
        await expect(page.get_by_role("status")).to_have_text("published 40 pages")

        rewind = {"action": "rewind", "id": page.url.partition("#")[2], "state": "publish"}
        assert (await page.request.post(f"{address}/dashboard/api/action", data=rewind)).ok
        await page.reload()
        await page.get_by_role("button", name="Approve").click()
        await expect(page.get_by_role("status")).to_have_text("published 40 pages")

        await page.get_by_role("button", name="Export").click()
        await expect(page.get_by_role("status")).to_be_empty()
        process.kill()
        await expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")

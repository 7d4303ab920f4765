"""A mounted dashboard behind a proxy that logs people in, and that serves it under a prefix of its own."""

import httpx
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from tests.dashboard.browser import in_browser, open_page, served
from tests.dashboard.machines import wide


def proxy_to(upstream, sessions):
    async def log_in(request):
        if request.method == "GET":
            return HTMLResponse('<form method="post"><button>Log in</button></form>')
        sessions.add("ada")
        response = RedirectResponse("/tools/ops/flows/", 303)
        response.set_cookie("session", "ada", httponly=True)
        return response

    async def forward(request):
        if request.cookies.get("session") not in sessions:
            return RedirectResponse("/login", 303)
        address = f"/{request.path_params['rest']}?{request.url.query}"
        answer = await upstream.request(
            request.method, address, headers=request.headers.raw, content=await request.body()
        )
        return Response(answer.content, answer.status_code, answer.headers)

    both = ["GET", "POST"]
    return Starlette(routes=[Route("/login", log_in, methods=both), Route("/tools/{rest:path}", forward, methods=both)])


@in_browser
async def test_it_is_seen_and_steered_only_while_logged_in(runtime, host):
    run, sessions = await runtime.start(wide, 1, id="a"), set()
    await run.until_waiting()
    async with (
        served(host) as inner,
        httpx.AsyncClient(base_url=inner, trust_env=False) as upstream,
        served(proxy_to(upstream, sessions)) as outer,
        open_page() as page,
    ):
        await page.goto(f"{outer}/tools/ops/flows/")
        await page.get_by_role("button", name="Log in").click()
        await page.get_by_role("link", name="a", exact=True).click()
        await page.get_by_role("button", name="Signal").click()

        sessions.clear()
        await page.get_by_role("button", name="Send").click()
        await expect(page.get_by_role("alert")).to_have_text("You are no longer logged in. Reload the page.")
        assert (await run.describe()).status == "waiting"

        sessions.add("ada")
        await page.get_by_role("button", name="Send").click()
        assert await run.result() == 1
        await expect(page.locator(".headline .badge")).to_have_text("completed")

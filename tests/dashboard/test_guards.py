import asyncio

import httpx
import pytest

from asyncflow.dashboard.server import serve
from tests.dashboard.machines import wide

CANCEL = {"action": "cancel", "id": "a"}


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
        {"origin": "http://other.test"},
        {"origin": "http://shop.test:81"},
        {"origin": "null"},
    ],
)
async def test_other_sites_are_refused_when_mounted(runtime, http, headers):
    run = await runtime.start(wide, 1, id="a")
    assert (await http.post("api/action", json=CANCEL, headers=headers)).status_code == 403
    assert (await http.get("api/runs", headers=headers)).status_code == 403
    await run.signal("go")
    assert await run.result() == 1


async def test_its_own_page_and_links_to_it_are_not(runtime, http):
    await runtime.start(wide, 1, id="a")
    assert (await http.post("api/action", json=CANCEL, headers={"origin": "http://shop.test"})).status_code == 200
    page = await http.get("", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
    policy = page.headers["content-security-policy"]
    assert page.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy


async def test_a_form_cannot_act(http):
    response = await http.post(
        "api/action", content='{"action": "cancel", "id": "a"}', headers={"content-type": "text/plain"}
    )
    assert response.status_code == 415


async def test_alone_it_needs_its_token_and_its_own_host(runtime):
    announced = asyncio.Future()
    serving = asyncio.create_task(serve(runtime, 0, announced.set_result))
    url = httpx.URL(await announced)
    assert url.host == "127.0.0.1"
    async with httpx.AsyncClient(base_url=url.copy_with(query=None), trust_env=False) as http:
        for address in "/", "/api/runs", "/static/main.js", "/?token=", "/?token=é":
            assert (await http.get(address)).status_code == 401
        assert (await http.get(url, headers={"host": "other.test"})).status_code == 400
        assert (await http.get("/api/runs", headers={"authorization": f"Bearer {url.params['token']}"})).is_success
        assert "HttpOnly" in (await http.get(url)).headers["set-cookie"]
        assert (await http.get("/api/runs")).is_success
        assert (await http.get("/api/runs", headers={"sec-fetch-site": "same-site"})).status_code == 403
    serving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await serving

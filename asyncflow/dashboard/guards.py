"""Who may talk to the dashboard."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def _adding(headers: dict[str, str], send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(headers)
        await send(message)

    return sending


def _is_cross_site(request: Request) -> bool:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        # A link to a run from a chat or an alert may open the page, which holds no data by itself.
        opens_page = headers.get("sec-fetch-dest") == "document" and request.scope["path"].endswith("/")
        return site not in ("same-origin", "none") and not (opens_page and request.method == "GET")
    # Browsers send the above only over HTTPS and to loopback addresses.
    try:
        return "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
    except ValueError:
        return True


class SameOrigin:
    """Refuses requests that other sites' pages make, and confines the dashboard's own page."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            send = _adding(_HEADERS | {"cache-control": "no-store"}, send)
            if _is_cross_site(Request(scope)):
                app = PlainTextResponse("The dashboard takes no requests from other sites.", 403)
        await app(scope, receive, send)


class RequireToken:
    """The token comes in the query, which leaves a cookie for later requests, or as a bearer token."""

    def __init__(self, app: ASGIApp, token: str, cookie: str) -> None:
        self._app, self._token, self._cookie = app, token, cookie

    def _fits(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), self._token.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, request = self._app, Request(scope)
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._fits(request.query_params.get("token")):
            # Lax, so that a link from another site opens the page. `SameOrigin` refuses all else that they may ask.
            (jar := Response()).set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
            send = _adding({"set-cookie": jar.headers["set-cookie"]}, send)
        elif not (self._fits(request.cookies.get(self._cookie)) or self._fits(bearer)):
            advice = "Open the address that `asyncflow dashboard` printed, with its token."
            app = PlainTextResponse(advice, 401, {"www-authenticate": "Bearer"})
        await app(scope, receive, send)

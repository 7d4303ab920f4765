"""The dashboard on its own: on loopback, behind a token."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from asyncflow.client.client import Client
from asyncflow.dashboard.app import Dashboard
from asyncflow.dashboard.guards import RequireToken
from asyncflow.errors import UsageError

_LOOPBACK = "127.0.0.1"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's business."""
        yield


async def serve(client: Client, port: int, announce: Callable[[str], None]) -> None:
    """Serve until cancelled. `announce` gets the address, token included, once it takes connections."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UsageError(f"cannot listen on port {port}: {error.strerror}; choose another port") from None
    with listener:
        port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
        # Cookies are shared between a host's ports, so each dashboard names its own.
        guarded = RequireToken(Dashboard(client), token, f"asyncflow-{port}")
        # A foreign Host is how a page whose name was pointed at this computer would arrive.
        app = TrustedHostMiddleware(guarded, [_LOOPBACK, "localhost"], www_redirect=False)
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=2
        )
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            announce(f"http://{_LOOPBACK}:{port}/?token={token}")
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving

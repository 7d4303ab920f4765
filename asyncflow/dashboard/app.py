"""The routes. A run's id travels in the query or the body, as it may hold anything that a path cannot."""

import json
from pathlib import Path
from typing import Any, TypeVar

import attrs
import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from asyncflow.client.client import Client
from asyncflow.client.run import Run
from asyncflow.codec import MAX_VALUE_BYTES
from asyncflow.dashboard.guards import SameOrigin
from asyncflow.errors import AsyncflowError, EncodingError, RunNotFound, StoreError
from asyncflow.history.events import HistoryEvent
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.text import parse_json, preview
from asyncflow.stores.protocol import Row, Status

T = TypeVar("T")

PAGE = 50
_STATIC = Path(__file__).with_name("static")
_LISTED = ("number", "id", "machine", "status", "created", "updated")
_CODES = {RunNotFound: 404, StoreError: 503, EncodingError: 400, ValueError: 400, msgspec.DecodeError: 400}


class _Filter(msgspec.Struct):
    id: str | None = None
    machine: str | None = None
    status: Status | None = None
    before: int | None = None


class _Place(msgspec.Struct):
    id: str
    seq: int | None = None


class _Signal(msgspec.Struct, tag="signal", tag_field="action"):
    id: str
    event: str
    value: str = ""
    """JSON as it was typed, since a browser would round large numbers."""


class _Cancel(msgspec.Struct, tag="cancel", tag_field="action"):
    id: str


class _Retry(msgspec.Struct, tag="retry", tag_field="action"):
    id: str


class _Rewind(msgspec.Struct, tag="rewind", tag_field="action"):
    id: str
    state: str


def _json(data: Any, status: int = 200) -> Response:
    # Starlette's own JSON response cannot encode a lone surrogate.
    return Response(json.dumps(data), status, media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    return _json({"error": str(error)}, next((code for kind, code in _CODES.items() if isinstance(error, kind)), 409))


def _query(request: Request, shape: type[T]) -> T:
    given = {name: value for name, value in request.query_params.items() if value}
    for name in given.keys() & {"before", "seq"}:
        if not (given[name].isdecimal() and len(given[name]) < 19):
            raise ValueError(f"{name} must be a whole number")
    return msgspec.convert(given, shape, strict=False)


def _listed(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _LISTED} | {"reason": (row.reason or "")[:300]}


def _event(event: HistoryEvent) -> dict[str, Any]:
    value = preview(event.value, 200)
    return {"seq": event.seq, "time": event.batch.time, "kind": event.kind, "state": event.state, "value": value}


async def _page(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


class Dashboard(Starlette):
    """Shows and steers the runs of a `Client` or a `Runtime`, which stays its owner's to open and close.

    It has no log-in of its own. Mount it behind your application's.
    """

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"Dashboard() takes a Client or a Runtime, not a {type(client).__name__}")
        self._client, self._inspector = client, Inspector(client)
        routes = [
            Route("/", _page),
            Route("/api/runs", self._runs),
            Route("/api/run", self._run),
            Route("/api/history", self._history),
            Route("/api/value", self._value),
            Route("/api/action", self._act, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ]
        handlers = dict.fromkeys([AsyncflowError, *_CODES], _refusal)
        super().__init__(routes=routes, middleware=[Middleware(SameOrigin)], exception_handlers=handlers)

    async def _runs(self, request: Request) -> Response:
        wanted = _query(request, _Filter)
        if wanted.id is None:
            rows = await self._inspector.runs(wanted.machine, wanted.status, wanted.before, PAGE + 1)
        else:
            try:
                rows = [await self._inspector.row(wanted.id)]
            except RunNotFound:
                rows = []
        return _json({"runs": [_listed(row) for row in rows[:PAGE]], "more": len(rows) > PAGE})

    async def _run(self, request: Request) -> Response:
        return _json(attrs.asdict(await self._inspector.report(_query(request, _Place).id)))

    async def _events(self, id: str, newest: int | None, count: int) -> list[HistoryEvent]:
        history = (await self._client.get(id)).history(count, reverse=True, after=newest and newest + 1)
        async for page in history.pages():
            return list(page.events)
        return []

    async def _history(self, request: Request) -> Response:
        """A page of events, from `seq` or the newest backwards."""
        place = _query(request, _Place)
        return _json([_event(event) for event in await self._events(place.id, place.seq, PAGE // 2)])

    async def _value(self, request: Request) -> Response:
        """One event's value in full."""
        place = _query(request, _Place)
        events = await self._events(place.id, place.seq, 1)
        if not events or events[0].seq != place.seq:
            raise RunNotFound(f"run {place.id!r} has no event {place.seq}")
        return Response(preview(events[0].value, MAX_VALUE_BYTES, indent=True), media_type="text/plain")

    async def _act(self, request: Request) -> Response:
        # No form can send this type, so it also stops other sites in a browser that does not name the origin.
        if request.headers.get("content-type", "").partition(";")[0] != "application/json":
            return _json({"error": "the body must be application/json"}, 415)
        action = msgspec.json.decode(await request.body(), type=_Signal | _Cancel | _Retry | _Rewind)
        run: Run[Any] = await self._client.get(action.id)
        match action:
            case _Signal():
                await run.signal(action.event, parse_json(action.value.strip() or "null", "the value"))
            case _Cancel():
                await run.cancel()
            case _Retry():
                await run.retry()
            case _Rewind():
                await run.rewind(action.state)
        return _json({})

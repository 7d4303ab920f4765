"""The routes. A run's id travels in the query or the body, as it may hold anything that a path cannot."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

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
from asyncflow.client.successors import listed_as
from asyncflow.codec import MAX_VALUE_BYTES
from asyncflow.dashboard.actions import Action, perform
from asyncflow.dashboard.guards import SameOrigin
from asyncflow.errors import AsyncflowError, EncodingError, RunNotFound, StoreError
from asyncflow.history.events import HistoryEvent
from asyncflow.inspection.events import KINDS, search
from asyncflow.inspection.faults import OUTCOMES, Fault
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.text import cut, preview
from asyncflow.stores.protocol import Row, Status

T = TypeVar("T")

PAGE = 50
_ROWS = {"faults": 25, "children": 10, "events": 25}
"""Of each list on a run's page."""
_STATIC = Path(__file__).with_name("static")
_LISTED = ("number", "machine", "status", "created", "updated", "due")
_CODES = {RunNotFound: 404, StoreError: 503, EncodingError: 400, ValueError: 400, msgspec.DecodeError: 400}


class _Filter(msgspec.Struct):
    id: str | None = None
    machine: str | None = None
    status: Status | None = None
    before: int | None = None


class _View(msgspec.Struct):
    id: str
    state: str | None = None
    """The one that is selected."""
    faults: int = 0
    children: int = 0
    """Where in each list to begin."""


class _Search(msgspec.Struct):
    id: str
    before: int | None = None
    after: int | None = None
    state: str | None = None
    kind: str | None = None


class _Value(msgspec.Struct):
    """An event of the history, an event that states need, the item of an error, a published value, or else
    something of the run.
    """

    id: str
    seq: int | None = None
    event: str | None = None
    item: int | None = None
    published: str | None = None
    of: Literal["result", "progress"] = "result"


def _json(data: Any, status: int = 200) -> Response:
    # Starlette's own JSON response cannot encode a lone surrogate.
    return Response(json.dumps(data), status, media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 409)
    return _json({"error": str(error), "type": type(error).__name__}, code)


def _query(request: Request, shape: type[T]) -> T:
    given = {name: value for name, value in request.query_params.items() if value}
    for name in given.keys() & {"before", "after", "seq", "faults", "children", "item"}:
        if not (given[name].isdecimal() and len(given[name]) < 19):
            raise ValueError(f"{name} must be a whole number")
    return msgspec.convert(given, shape, strict=False)


def _listed(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _LISTED} | {"id": listed_as(row), "reason": cut(row.reason or "", 300)}


def _brief(fault: Fault) -> Fault:
    return attrs.evolve(fault, item=preview(fault.item, 300) if fault.branch else None)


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
        machine, elsewhere = wanted.machine and wanted.machine.strip(), None
        if wanted.id is None:
            rows = await self._inspector.runs(machine or None, wanted.status, wanted.before, PAGE + 1)
        else:
            rows = await self._named(wanted.id) or await self._named(wanted.id.strip())
            if rows and not (wanted.status in (None, rows[0].status) and machine in (None, "", rows[0].machine)):
                rows, elsewhere = [], _listed(rows[0])
        return _json({"runs": [_listed(row) for row in rows[:PAGE]], "more": len(rows) > PAGE, "elsewhere": elsewhere})

    async def _named(self, id: str) -> list[Row]:
        try:
            return [await self._inspector.row(id)] if id else []
        except RunNotFound:
            return []

    async def _run(self, request: Request) -> Response:
        view, inspector = _query(request, _View), self._inspector
        report, selected = await inspector.report(view.id), view.state and await inspector.state(view.id, view.state)
        faults = await inspector.faults(view.id, view.faults, _ROWS["faults"])
        parts = {
            "faults": attrs.asdict(attrs.evolve(faults, entries=[_brief(fault) for fault in faults.entries])),
            "children": attrs.asdict(await inspector.children(view.id, view.children, _ROWS["children"])),
            "selected": attrs.asdict(selected) if selected else None,
        }
        return _json(attrs.asdict(report) | parts | {"outcomes": OUTCOMES, "kinds": KINDS, "rows": _ROWS})

    async def _history(self, request: Request) -> Response:
        """A page of events: those just `after` one, or else just `before` one, or the newest."""
        wanted = _query(request, _Search)
        run: Run[Any] = await self._client.get(wanted.id)
        backwards = wanted.after is None
        state = wanted.state and wanted.state.strip()
        found = await search(
            run, wanted.before if backwards else wanted.after, backwards, _ROWS["events"], state or None, wanted.kind
        )
        return _json({"events": [*map(_event, found.events)], "oldest": found.oldest, "newest": found.newest})

    async def _value(self, request: Request) -> Response:
        value = await self._in_full(_query(request, _Value))
        return Response(preview(value, MAX_VALUE_BYTES, indent=True), media_type="text/plain")

    async def _in_full(self, wanted: _Value) -> Any:
        id, inspector = wanted.id, self._inspector
        if wanted.seq is not None:
            found = await search(await self._client.get(id), wanted.seq + 1, True, 1)
            if found.newest != wanted.seq or not found.events:
                raise RunNotFound(f"run {id!r} has no event {wanted.seq}")
            return found.events[0].value
        if wanted.item is not None:
            if not (faults := (await inspector.faults(id, wanted.item, 1)).entries):
                raise RunNotFound(f"run {id!r} no longer has that error")
            return faults[0].item
        if wanted.published is not None:
            return (await inspector.published(id)).get(wanted.published)
        if wanted.event is not None:
            return await inspector.event(id, wanted.event)
        return await (inspector.result(id) if wanted.of == "result" else inspector.progress(id))

    async def _act(self, request: Request) -> Response:
        # No form can send this type, so it also stops other sites in a browser that does not name the origin.
        if request.headers.get("content-type", "").partition(";")[0] != "application/json":
            return _json({"error": "the body must be application/json"}, 415)
        action: Action = msgspec.json.decode(await request.body(), type=Action)
        return _json({"notice": await perform(self._client, self._inspector, action)})

"""The routes. A run's id travels in the query or the body, as it may hold anything that a path cannot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from asyncflow.client import fleet
from asyncflow.client.client import Client
from asyncflow.client.run import Run
from asyncflow.codec import MAX_VALUE_BYTES
from asyncflow.dashboard import bulk, listing
from asyncflow.dashboard.actions import Action, perform
from asyncflow.dashboard.guards import SameOrigin
from asyncflow.dashboard.wire import CODES, answer, body, query, refusal
from asyncflow.errors import AsyncflowError, RunNotFound
from asyncflow.history.events import HistoryEvent
from asyncflow.inspection.events import KINDS, search
from asyncflow.inspection.faults import OUTCOMES, Fault
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.text import preview

_ROWS = {"faults": 25, "children": 10, "events": 25}
"""Of each list on a run's page."""
_STATIC = Path(__file__).with_name("static")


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
            Route("/api/counts", self._counts),
            Route("/api/errors", self._errors),
            Route("/api/selection", self._selection),
            Route("/api/backlog", self._backlog),
            Route("/api/schedules", self._schedules),
            Route("/api/run", self._run),
            Route("/api/history", self._history),
            Route("/api/value", self._value),
            Route("/api/action", self._act, methods=["POST"]),
            Route("/api/bulk", self._bulk, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ]
        handlers = dict.fromkeys([AsyncflowError, *CODES], refusal)
        super().__init__(routes=routes, middleware=[Middleware(SameOrigin)], exception_handlers=handlers)

    async def _runs(self, request: Request) -> Response:
        return answer(await listing.runs(self._client, query(request, listing.Page)))

    async def _counts(self, request: Request) -> Response:
        return answer(await listing.counts(self._client, query(request, listing.Wanted)))

    async def _errors(self, request: Request) -> Response:
        return answer(await listing.errors(self._client, query(request, listing.Wanted)))

    async def _selection(self, request: Request) -> Response:
        return answer(msgspec.to_builtins(await bulk.count(self._client, query(request, listing.Wanted))))

    async def _bulk(self, request: Request) -> Response:
        return await bulk.carry_out(self._client, await body(request, bulk.Order))

    async def _backlog(self, request: Request) -> Response:
        client = self._client
        parts: dict[str, Sequence[Any]] = {
            "machines": await client.stats(),
            "limits": await fleet.limits(await client.connection()),
            "workers": await client.workers(),
        }
        return answer({name: [attrs.asdict(each, recurse=False) for each in found] for name, found in parts.items()})

    async def _schedules(self, request: Request) -> Response:
        found, now = await self._client.schedules(), (await self._client.connection()).clock.time()
        return answer({"schedules": [attrs.asdict(each) for each in found], "now": now})

    async def _run(self, request: Request) -> Response:
        view, inspector = query(request, _View), self._inspector
        report, selected = await inspector.report(view.id), view.state and await inspector.state(view.id, view.state)
        faults = await inspector.faults(view.id, view.faults, _ROWS["faults"])
        parts = {
            "faults": attrs.asdict(attrs.evolve(faults, entries=[_brief(fault) for fault in faults.entries])),
            "children": attrs.asdict(await inspector.children(view.id, view.children, _ROWS["children"])),
            "selected": attrs.asdict(selected) if selected else None,
        }
        return answer(attrs.asdict(report) | parts | {"outcomes": OUTCOMES, "kinds": KINDS, "rows": _ROWS})

    async def _history(self, request: Request) -> Response:
        """A page of events: those just `after` one, or else just `before` one, or the newest."""
        wanted = query(request, _Search)
        run: Run[Any] = await self._client.get(wanted.id)
        backwards = wanted.after is None
        state = wanted.state and wanted.state.strip()
        found = await search(
            run, wanted.before if backwards else wanted.after, backwards, _ROWS["events"], state or None, wanted.kind
        )
        return answer({"events": [*map(_event, found.events)], "oldest": found.oldest, "newest": found.newest})

    async def _value(self, request: Request) -> Response:
        value = await self._in_full(query(request, _Value))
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
        return answer({"notice": await perform(self._client, self._inspector, await body(request, Action))})

"""`Runtime.check()`: rehearsing every unfinished run, over a store that takes no writes."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Sequence
from typing import Any, cast

import attrs

from asyncflow.client.catalogue import Catalogue
from asyncflow.client.connection import Connection
from asyncflow.clock import Clock
from asyncflow.core import records as r
from asyncflow.logs import about, log
from asyncflow.runtime.rehearsal.run import Rehearsal
from asyncflow.runtime.shared.services import Services
from asyncflow.runtime.shared.settings import Settings
from asyncflow.runtime.worker import quarantine
from asyncflow.runtime.worker.queues import Queue, queues_of
from asyncflow.stores.protocol import MAIL_LIMIT, Operation, Row, Status, Store
from asyncflow.tuning import Tuning

_UNFINISHED: tuple[Status, ...] = ("blocked", "running", "waiting")
_AT_ONCE = 100
_PATIENCE = 10.0
"""Seconds for which a body may be busy with other things before it has made its recorded calls."""
_READS = ("get", "scan", "read", "inbox", "checkpoint", "watched_by", "version", "close")


@attrs.frozen
class Misfit:
    """A run that this code would block."""

    id: str
    reason: str


class _Unwritten:
    """Has the store's reads and nothing else of it. It says yes to every commit."""

    overlaps = False

    def __init__(self, store: Store) -> None:
        vars(self).update({name: getattr(store, name) for name in _READS})

    def renew(self) -> None:
        pass

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        return [True] * len(operations)


async def check(
    store: Store, catalogue: Catalogue, clock: Clock, tuning: Tuning, settings: Settings
) -> AsyncGenerator[Misfit, None]:
    await store.open_to_read()
    connection = Connection(cast(Store, _Unwritten(store)), catalogue.codec, clock, None, tuning)
    try:
        settings = attrs.evolve(settings, concurrency=sys.maxsize)
        services = Services(connection, catalogue, settings, limits=False)
        named: set[str] = set()
        for queue in queues_of(catalogue, settings).values():
            for status in _UNFINISHED:
                before = None
                while rows := await store.scan(queue.name, status, before, _AT_ONCE):
                    before = rows[-1].number
                    for misfit in await asyncio.gather(*[_rehearse(services, queue, row) for row in rows]):
                        if misfit is not None and misfit.id not in named:
                            named.add(misfit.id)
                            yield misfit
    finally:
        await connection.close(0)


async def _rehearse(services: Services, queue: Queue, row: Row) -> Misfit | None:
    if row.crashes >= quarantine.GUILTY:
        return Misfit(row.id, quarantine.reason(row))
    run, loop = Rehearsal(services, queue, row), services.loop
    unread = await services.store.inbox(row.id, MAIL_LIMIT)
    run.receive([mail for mail in unread if mail.body and isinstance(r.decode(mail.body), r.Signalled)], 0.0)
    run.load(row, [], None, alone=False)
    try:
        seen: Any = None
        calm, pause = 0, 0.0
        while not run.has_left and calm < 2:
            await asyncio.sleep(pause := min(2 * pause + 0.001, 0.05))
            calm = calm + 1 if run.is_at_rest() else 0
            if (progress := run.progress_made()) != seen:
                seen, deadline = progress, loop.time() + _PATIENCE
            elif loop.time() > deadline:
                message = "run %r was checked only in part, as its code is slow to make its recorded calls"
                log.warning(message, row.id, extra=about(row.id))
                break
        run.look_ahead()
    finally:
        run.hand_back()
        await run.scheduler.drain(loop.time() + 1)
    origin = run.state.origin
    return None if run.reason is None else Misfit(origin.run_id if origin else row.id, run.reason)

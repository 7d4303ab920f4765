"""Callers waiting for runs to end."""

import asyncio
import contextlib
import contextvars
import time

from asyncflow.client.committer import patiently
from asyncflow.core.records import Closed
from asyncflow.errors import UsageError
from asyncflow.stores.protocol import ENDED, Store

Ending = asyncio.Future[Closed | None]
"""The run's last record, or None for "look in the store"."""

_INTERVAL = 0.025


class Watch:
    """A run that ends here says so itself. For the rest, one task looks whenever another connection commits."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[str, dict[Ending, None]] = {}
        self._newcomers: list[str] = []
        self._hinted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, id: str) -> Ending:
        future: Ending = self._loop.create_future()
        self._waiters.setdefault(id, {})[future] = None
        self._newcomers.append(id)
        if self._task is None:
            self._task = self._loop.create_task(self._look(), name="asyncflow-watch", context=contextvars.Context())
        return future

    def remove(self, id: str, future: Ending) -> None:
        if not future.cancel() and not future.cancelled():
            future.exception()  # marks it as seen
        if (waiters := self._waiters.get(id)) is not None:
            waiters.pop(future, None)
            if not waiters:
                del self._waiters[id]

    def tell(self, id: str, closed: Closed | None) -> None:
        for future in self._waiters.pop(id, ()):
            if not future.done():
                future.set_result(closed)

    def hint(self) -> None:
        self._hinted.set()

    async def _look(self) -> None:
        seen, pause, rest = None, _INTERVAL, 0.0
        try:
            while self._waiters:
                newcomers, self._newcomers = self._newcomers, []
                await asyncio.sleep(rest)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._hinted.wait()
                self._hinted.clear()
                version = await patiently(self._store.version)
                # A run that seemed to be here may have been taken, and have ended before the last look.
                ids = [id for id in newcomers if id in self._waiters] if version == seen else list(self._waiters)
                if not ids:
                    pause = min(pause * 1.1, 0.2)
                    continue
                seen, began = version, time.monotonic()
                going = {row.id for row in await patiently(self._store.get, ids) if row.status not in ENDED}
                for id in ids:
                    if id not in going:
                        self.tell(id, None)
                pause, rest = _INTERVAL, 4 * (time.monotonic() - began)
        finally:
            self._task = None
            self._newcomers.clear()

    async def close(self) -> None:
        waiters, self._waiters = self._waiters, {}
        for id, futures in waiters.items():
            for future in futures:
                if not future.done():
                    future.set_exception(
                        UsageError(f"the runtime or client was closed while run {id!r} was unfinished")
                    )
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])

"""Looking up runs by id. Those asked for while a query is out share the next, so no answer predates its question."""

import asyncio
import contextvars

from asyncflow.stores.protocol import Row, Store
from asyncflow.waiting import lazy_task

_Asked = list[tuple[str, asyncio.Future[Row | None]]]


class Lookups:
    def __init__(self, store: Store) -> None:
        self._store, self._loop = store, asyncio.get_running_loop()
        self._is_asking = False
        self._asked: _Asked = []
        self._task: asyncio.Task[list[Row]] | None = None

    async def row(self, id: str) -> Row | None:
        if self._is_asking:
            answer: asyncio.Future[Row | None] = self._loop.create_future()
            self._asked.append((id, answer))
            return await answer
        self._is_asking = True
        try:
            rows = await self._store.get([id])
        finally:
            self._ask_next()
        return rows[0] if rows else None

    def _ask_next(self) -> None:
        asked, self._asked = [each for each in self._asked if not each[1].done()], []
        self._is_asking, self._task = bool(asked), None
        if asked:
            self._task = lazy_task(self._loop, self._store.get({id for id, _ in asked}), contextvars.Context())
            self._task.add_done_callback(lambda task: self._answer(task, asked))

    def _answer(self, task: asyncio.Task[list[Row]], asked: _Asked) -> None:
        error = None if task.cancelled() else task.exception()
        rows = {} if task.cancelled() or error else {row.id: row for row in task.result()}
        for id, answer in asked:
            if task.cancelled():
                answer.cancel()
            elif not answer.done():
                answer.set_exception(error) if error else answer.set_result(rows.get(id))
        self._ask_next()

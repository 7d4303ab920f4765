"""Looking up runs by id. Those asked for while a query is out share the next, so no answer predates its question."""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Coroutine
from typing import Any, Generic, TypeVar

from asyncflow.waiting import lazy_task

T = TypeVar("T")

_Asked = list[tuple[str, asyncio.Future[T | None]]]


class Lookups(Generic[T]):
    def __init__(
        self, query: Callable[[Collection[str]], Coroutine[Any, Any, list[T]]], id_of: Callable[[T], str]
    ) -> None:
        self._query, self._id_of, self._loop = query, id_of, asyncio.get_running_loop()
        self._is_asking = False
        self._asked: _Asked[T] = []
        self._task: asyncio.Task[list[T]] | None = None

    async def find(self, id: str) -> T | None:
        if self._is_asking:
            answer: asyncio.Future[T | None] = self._loop.create_future()
            self._asked.append((id, answer))
            return await answer
        self._is_asking = True
        try:
            rows = await self._query([id])
        finally:
            self._ask_next()
        return rows[0] if rows else None

    def _ask_next(self) -> None:
        asked, self._asked = [each for each in self._asked if not each[1].done()], []
        self._is_asking, self._task = bool(asked), None
        if asked:
            self._task = lazy_task(self._loop, self._query({id for id, _ in asked}), contextvars.Context())
            self._task.add_done_callback(lambda task: self._answer(task, asked))

    def _answer(self, task: asyncio.Task[list[T]], asked: _Asked[T]) -> None:
        error = None if task.cancelled() else task.exception()
        rows = {} if task.cancelled() or error else {self._id_of(row): row for row in task.result()}
        for id, answer in asked:
            if task.cancelled():
                answer.cancel()
            elif not answer.done():
                answer.set_exception(error) if error else answer.set_result(rows.get(id))
        self._ask_next()

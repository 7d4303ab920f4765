"""Small things that asyncio lacks."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")

_EAGER = getattr(getattr(asyncio, "eager_task_factory", None), "__code__", None)
"""What every eager task factory shares, from Python 3.12."""
_TIDY = 4096
"""At each multiple of this length, a queue is rid of those who were served elsewhere."""


def lazy_task(
    loop: asyncio.AbstractEventLoop,
    work: Coroutine[Any, Any, T],
    context: Context | None = None,
    name: str | None = None,
) -> asyncio.Task[T]:
    """A task that begins on a later turn, even on a loop whose task factory is eager."""
    if _EAGER is not None and getattr(loop.get_task_factory(), "__code__", None) is _EAGER:
        return asyncio.Task(work, loop=loop, name=name, context=context)
    return loop.create_task(work, name=name, context=context)


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Slots:
    """A first-come, first-served semaphore.

    Unlike asyncio's, it can be taken without a coroutine, and releasing many in one turn of the loop
    costs no more for each than releasing one.
    """

    def __init__(self, count: int) -> None:
        self.served = 0
        """How many have been handed to those who waited."""
        self.free = count
        self._queue: deque[asyncio.Future[None]] = deque()

    def take(self) -> bool:
        """Take one if it is free. Nobody is waiting then."""
        if not self.free:
            return False
        self.free -= 1
        return True

    async def acquire(self, lenders: deque[asyncio.Future[None]] | None = None) -> None:
        """The caller also joins `lenders`, a queue whose keeper may hand it a slot of its own first."""
        if self.free:
            self.free -= 1
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for queue in (self._queue,) if lenders is None else (self._queue, lenders):
            queue.append(turn)
            if len(queue) % _TIDY == 0 and queue[len(queue) // 2].done():
                waiting = [each for each in queue if not each.done()]
                queue.clear()
                queue += waiting
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        while self._queue:
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
                self.served += 1
                return
        self.free += 1

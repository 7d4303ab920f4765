"""Every branch decodes a copy of its fork's `shared`, so that no mutation leaks. These bound what large ones cost."""

import asyncio
from collections import deque

from asyncflow.core.records import Args

LARGE_BYTES = 2 << 10
"""A whole window of anything smaller is decoded in a moment."""
_TURN_BYTES = 512 << 10
_HELD_BYTES = 32 << 20
_FEWEST_COPIES = 16


def most_copies(shared: Args) -> int:
    """How many branches a fork with no `limit` may keep in progress, for the memory that they take."""
    return max(_HELD_BYTES // (sum(map(len, shared)) or 1), _FEWEST_COPIES)


class Decoding:
    """Spreads a worker's decoding over the turns of the loop, first come first served."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def turn(self, size: int) -> None:
        if not self._queue:
            self._loop.call_soon(self._serve)
        self._queue.append((size, turn := self._loop.create_future()))
        await turn

    def _serve(self) -> None:
        room = _TURN_BYTES
        while self._queue and room > 0:
            size, turn = self._queue.popleft()
            if not turn.done():
                turn.set_result(None)
                room -= size
        if self._queue:
            self._loop.call_soon(self._serve)

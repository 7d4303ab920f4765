"""A store whose process dies at a chosen commit."""

import asyncio
from collections.abc import Sequence

from asyncflow.core.names import show
from asyncflow.core.records import unpack
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Append, Operation, Poll, Work


class MortalStore(MemoryStore):
    """Takes a number of commits. The process dies in the next: it does not land, and nothing later does."""

    def __init__(self, memory: Memory, commits: float) -> None:
        super().__init__(memory)
        self._commits = commits
        self.died = asyncio.Event()
        self.lost: list[str] = []
        """The states that the fatal commit had records of."""

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        self._commits -= 1
        if self._commits >= 0:
            return await super().commit(operations, now)
        if not self.died.is_set():
            batches = [batch for each in operations if isinstance(each, Append) for batch in each.batches]
            paths = [getattr(record, "path", "") for batch in batches for record in unpack(batch.body)]
            self.lost = [show(path) for path in dict.fromkeys(paths) if path]
            self.died.set()
        return [False] * len(operations)

    async def poll(self, poll: Poll) -> Work:
        return Work([], [], False, None) if self.died.is_set() else await super().poll(poll)

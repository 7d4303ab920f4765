"""A store whose process dies at a chosen commit."""

import asyncio
from collections.abc import Sequence

from asyncflow.core.names import show
from asyncflow.history.reader import Reader
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Append, Batch, Operation, Poll, Work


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
            paths = [path for each in operations if isinstance(each, Append) for path in await self._paths(each)]
            self.lost = [show(path) for path in dict.fromkeys(paths) if path]
            self.died.set()
        return [False] * len(operations)

    async def _paths(self, append: Append) -> list[str]:
        async def read(id: str, seq: int, limit: int, reverse: bool) -> list[Batch]:
            return [each for each in append.batches if each.seq == seq] or await self.read(id, seq, limit, reverse)

        batches = Reader(read, append.id).forwards(append.seq, append.next_seq)
        return [getattr(record, "path", "") async for records in batches for record in records]

    async def poll(self, poll: Poll) -> Work:
        return Work([], [], False, None) if self.died.is_set() else await super().poll(poll)

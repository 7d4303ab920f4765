"""What a rehearsal has in place of a worker's store and pools."""

import asyncio
import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any, Self, cast

import attrs

from asyncflow.client.catalogue import Catalogue
from asyncflow.client.connection import Connection
from asyncflow.machine.signature import Signature
from asyncflow.runtime.shared.pools import Pools
from asyncflow.runtime.shared.services import Services
from asyncflow.runtime.shared.settings import Settings
from asyncflow.stores.protocol import Batch, Checkpoint, Create, Operation, Row, Store


class Unwritten:
    """Has the store's reads and nothing else of it. Commits are answered, and go nowhere."""

    overlaps = False
    error: Exception | None = None
    """That of a read. A worker would try again for ever, but the check must end with it."""

    def __init__(self, store: Store) -> None:
        self._store, self.close = store, store.close
        self.get, self.read = functools.partial(self._ask, store.get), functools.partial(self._ask, store.read)
        self.watched_by = functools.partial(self._ask, store.watched_by)
        self.newest = functools.partial(self._ask, store.newest)
        self.entries = functools.partial(self._ask, store.entries)
        self._heads: dict[str, int] = {}

    async def _ask(self, read: Any, *args: object) -> Any:
        try:
            return await read(*args)
        except Exception as error:
            self.error = error
        await asyncio.Event().wait()

    async def endings(self, ids: Collection[str]) -> list[tuple[Row, list[Batch]]]:
        """Earlier formats cannot give the batches."""
        return [(row, []) for row in await self.get(ids)]

    def hold_at(self, id: str, seq: int) -> None:
        """The run is rehearsed as it was then, though a worker may be taking it further."""
        self._heads[id] = seq

    async def checkpoint(self, id: str) -> Checkpoint | None:
        found: Checkpoint | None = await self._ask(self._store.checkpoint, id)
        return found if found is not None and found.seq <= self._heads.pop(id) else None

    def renew(self) -> None:
        pass

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        """A child that has completed is found, so that its result is read. Any other seems to have just begun."""
        children = [op.id for op in operations if isinstance(op, Create)]
        rows = await self.get(children) if children else []
        completed = {row.id for row in rows if row.status == "completed"}
        return [not (isinstance(op, Create) and op.id in completed) for op in operations]


class _NoPools(Pools):
    """It is also every pool and every place in one, so that no process is started and no attempt queues."""

    on_loop = True

    def pool_for(self, signature: Signature) -> Any:
        return self

    async def slot(self) -> Self:
        return self

    def release(self) -> None:
        pass


class Unlimited(Services):
    def __init__(self, connection: Connection, catalogue: Catalogue, settings: Settings) -> None:
        super().__init__(connection, catalogue, attrs.evolve(settings, concurrency=sys.maxsize))
        self.pools, self.unwritten = _NoPools({}), cast(Unwritten, connection.store)

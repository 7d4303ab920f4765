"""Where functions run that do not run on the loop: the runtime's pools, and its own threads."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from asyncflow.errors import PoolError
from asyncflow.machine.signature import Signature
from asyncflow.reactors import ReactorPool, SimpleReactor

THREADS = 64


class Pools:
    def __init__(self, named: Mapping[str, ReactorPool[Any]]) -> None:
        self._named = named
        self._threads = ReactorPool.synchronous(SimpleReactor(THREADS))
        self._lingering: dict[str, asyncio.Future[None]] = {}
        """The ends of threads that have outlived their attempts, by idempotency key."""

    def pool_for(self, signature: Signature) -> ReactorPool[Any]:
        if signature.pool is not None and signature.pool not in self._named:
            raise PoolError(
                f"{signature.task.describe()} asks for the pool {signature.pool!r}, which this runtime lacks"
            )
        return self._threads if signature.pool is None else self._named[signature.pool]

    def linger(self, key: str, ended: asyncio.Future[None]) -> None:
        self._lingering[key] = ended
        ended.add_done_callback(lambda _: self._lingering.pop(key, None))

    def lingering_at(self, key: Callable[[], str]) -> asyncio.Future[None] | None:
        """The key is worked out only if need be."""
        return self._lingering.get(key()) if self._lingering else None

    async def aclose(self) -> None:
        """Only the threads are the runtime's own to close."""
        await self._threads.aclose()

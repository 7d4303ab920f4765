"""A worker's lease, on a connection, loop and thread of its own, so that nothing the worker does can delay it."""

import asyncio
import concurrent.futures
import contextlib
import threading

from asyncflow.stores.postgres.address import Address
from asyncflow.stores.postgres.pool import Pool
from asyncflow.stores.postgres.schema import FORMAT

_ENDING_SECONDS = 0.5


class Lease:
    def __init__(self, address: Address, worker: str, seconds: float) -> None:
        self._address, self._worker, self._seconds = address, worker, seconds
        self._pool = Pool(address, 1)
        self._loop = asyncio.SelectorEventLoop()
        self._ending = asyncio.Event()
        self._over = False
        self._guard = threading.Lock()
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._serve, name="asyncflow-postgres-lease", daemon=True)
        self._thread.start()

    async def begin(self) -> None:
        await asyncio.wrap_future(self._submit(None))

    def renew(self) -> None:
        # A silent connection is given up while there is still time to renew on another.
        with contextlib.suppress(concurrent.futures.CancelledError):
            self._submit(min(max(self._seconds / 3, 1.0), 5.0)).result()

    async def end(self) -> None:
        with self._guard:
            self._over = True
            self._loop.call_soon_threadsafe(self._ending.set)
        ended = asyncio.wrap_future(self._ended)
        try:
            if (await asyncio.wait([ended], timeout=_ENDING_SECONDS))[0]:
                self._thread.join()
        finally:
            ended.cancel()

    def _submit(self, patience: float | None) -> concurrent.futures.Future[None]:
        with self._guard:
            if self._over:
                return self._ended
            return asyncio.run_coroutine_threadsafe(self._renew(patience), self._loop)

    async def _renew(self, patience: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._pool.call("renew", FORMAT, self._worker, self._seconds, repeatable=True)
                return
        raise self._address.failure(TimeoutError())

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_ended())
        self._ended.set_result(None)

    async def _until_ended(self) -> None:
        await self._ending.wait()
        for renewal in asyncio.all_tasks() - {asyncio.current_task()}:
            renewal.cancel()
        await self._pool.close()

"""Group commit: one writer takes all that is pending, across runs, as soon as the last commit has ended.

- Nobody is told of an operation before the commit that holds it is durable.
- A store error voids the whole commit, which is tried again unchanged for as long as it takes.
  If the first try did land, the second is refused by the store's fences, and `after_error` says so.
- A commit and the queue behind it are bounded in bytes. Producers wait in `room`.
"""

import asyncio
import contextvars
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar, TypeVarTuple

from asyncflow.clock import Clock
from asyncflow.errors import StoreError
from asyncflow.logs import log
from asyncflow.stores.protocol import Append, Operation, Store

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

COMMIT_BYTES = 4 << 20
COMMIT_OPERATIONS = 2048
QUEUE_BYTES = 16 << 20
_STAGGER = 32


class Source(Protocol):
    """A run that gathers its own records, and hands them over when a commit begins."""

    def seal(self, budget: int, now: float) -> tuple[Append, int]:
        """An append of about `budget` bytes at most, and its size."""

    def committed(self, append: Append, accepted: bool) -> None: ...


async def back_off(error: Exception, tries: int) -> None:
    pause = min(0.01 * 2 ** min(tries, 10), 1.0)
    if tries < 3 or tries % 30 == 0:
        log.warning("the store failed, and is tried again in %.2f s: %s", pause, error)
    await asyncio.sleep(pause)


async def patiently(call: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
    """Call the store until it answers. For work on behalf of task code, which must never see its errors."""
    for tries in itertools.count():
        try:
            return await call(*args)
        except Exception as error:
            await back_off(error, tries)
    raise AssertionError


_Request = tuple[Operation, int, asyncio.Future[bool], Callable[[], None] | None]


class Committer:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._loop = asyncio.get_running_loop()
        self._sources: dict[Source, None] = {}
        self._requests: deque[_Request] = deque()
        self._sent: list[_Request] = []
        self._task: asyncio.Task[None] | None = None
        self._context = contextvars.Context()
        self._has_room = asyncio.Event()
        self._closed = False
        self.queued = 0
        """Bytes not yet committed. Sources add their own."""
        self.commits = 0
        self.lock = asyncio.Lock()
        """Held during a commit and its acknowledgements, and by whoever must see neither half done."""
        self.after_error: Callable[[], None] = lambda: None

    @property
    def busy(self) -> bool:
        return self._task is not None

    @property
    def requests(self) -> int:
        return len(self._requests) + len(self._sent)

    async def room(self) -> None:
        while self.queued > QUEUE_BYTES and not self._closed:
            self._has_room.clear()
            await self._has_room.wait()

    async def drained(self) -> None:
        """Wait for the commit that holds what is pending now."""
        target = self.commits + 2
        while self.busy and self.commits < target:
            await asyncio.sleep(0)
            async with self.lock:
                pass

    def forget(self, source: Source, unsealed: int) -> None:
        self._sources.pop(source, None)
        self._free(unsealed)

    def _free(self, size: int) -> None:
        self.queued -= size
        self._has_room.set()

    def mark(self, source: Source) -> None:
        self._sources[source] = None
        if self._task is None:
            self._begin()

    async def submit(self, operation: Operation, size: int, then: Callable[[], None] | None = None) -> bool:
        """Whether the store accepted it. If so `then` is called, even if this caller has been cancelled."""
        if self.queued > QUEUE_BYTES:
            await self.room()
        return await self.enqueue(operation, size, then)

    def enqueue(self, operation: Operation, size: int, then: Callable[[], None] | None) -> asyncio.Future[bool]:
        if self._closed:
            raise StoreError("the store is closed")
        future: asyncio.Future[bool] = self._loop.create_future()
        self._requests.append((operation, size, future, then))
        self.queued += size
        if self._task is None:
            self._begin()
        return future

    def _begin(self) -> None:
        if not self._closed:
            self._task = self._loop.create_task(self._work(), name="asyncflow-commit", context=self._context)

    async def _work(self) -> None:
        try:
            overlaps, staggered = self._store.overlaps, False
            while pending := len(self._sources) + len(self._requests):
                # Many runs in step would leave the loop and the store idle by turns. In two halves, they overlap.
                most = pending // 2 if overlaps and pending >= _STAGGER and not staggered else COMMIT_OPERATIONS
                async with self.lock:
                    await self._commit(min(most, COMMIT_OPERATIONS))
                if not (staggered := overlaps and bool(self._sources or self._requests)):
                    await asyncio.sleep(0)  # those just told may have more within a turn, and it can ride together
        finally:
            self._task = None

    async def _commit(self, most: int) -> None:
        now, size = self._clock.time(), 0
        operations: list[Operation] = []
        requests = self._sent = []
        # Half the room is kept for runs in progress, so that a flood of starts cannot starve them.
        while self._requests and size < COMMIT_BYTES // 2 and len(requests) < min(most, COMMIT_OPERATIONS // 2):
            request = self._requests.popleft()
            size += request[1]
            if not request[2].cancelled():
                requests.append(request)
                operations.append(request[0])
        sources = []
        for source in list(itertools.islice(self._sources, most - len(requests))):
            del self._sources[source]
            append, taken = source.seal(COMMIT_BYTES - size, now)
            sources.append((source, append))
            operations.append(append)
            if (size := size + taken) >= COMMIT_BYTES:
                break
        accepted = await self._persist(operations, now) if operations else []
        self.commits += 1
        self._free(size)
        for (_, _, future, then), landed in zip(requests, accepted, strict=False):
            if landed and then is not None:
                then()
            if not future.done():
                future.set_result(landed)
        for (source, append), landed in zip(sources, accepted[len(requests) :], strict=True):
            source.committed(append, landed)
        self._sent = []

    async def _persist(self, operations: list[Operation], now: float) -> list[bool]:
        tries = 0
        while True:
            try:
                accepted = await self._store.commit(operations, now)
            except Exception as error:
                await back_off(error, tries)
                tries += 1
            else:
                if tries:
                    self.after_error()
                return accepted

    async def close(self, patience: float) -> None:
        """Commit what is pending, giving up after `patience` seconds."""
        try:
            if self._task is not None:
                await asyncio.wait([self._task], timeout=patience)
        finally:
            self._closed = True
            self._has_room.set()
            for _, _, future, _ in (*self._sent, *self._requests):
                if not future.done():
                    future.set_exception(StoreError("the store was closed before it confirmed this write"))
            if task := self._task:
                task.cancel()
                await asyncio.wait([task])

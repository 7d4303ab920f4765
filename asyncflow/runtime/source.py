"""Reading a fork's items, as there is room for them.

A source that an earlier attempt read in part is read again from its start. Its first items are checked
against the record, or dropped as seen where the fork has an `identity`. The source is a scope of its
own, so the keys of its durable calls do not depend on whether a rerun reads it at all.

What is read from a synchronous source is recorded before anything else runs, so a rerun knows how far to read it.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from asyncflow.client.committer import QUEUE_BYTES
from asyncflow.core import records as r
from asyncflow.core.names import branch_place
from asyncflow.core.state import OPEN, Node
from asyncflow.errors import EncodingError
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.fork import Fork
from asyncflow.runtime.items import END, recorded
from asyncflow.waiting import resolve

if TYPE_CHECKING:
    from asyncflow.runtime.join import Join

_RECORD_BYTES = 256 << 10
_TURN = 1000
"""Items to take before letting the loop turn."""


class Source:
    error: BaseException | None = None
    finished = ended_unrecorded = False
    _entered = _stopped = False
    _resting: asyncio.Future[None] | None = None

    def __init__(self, join: Join) -> None:
        self._join, self._run = join, join.run
        self.items: list[bytes] = []
        """Read, and not yet recorded."""
        self._identities: dict[bytes, None] = {}
        self._bytes = 0
        self._corrected = join.is_corrected()
        self._withheld: dict[bytes | int, Node] = {}

    def withhold(self, branches: list[Node]) -> list[Node]:
        """After a correction, unfinished branches wait for their new items. Gives those that need not."""
        if not self._corrected:
            return branches
        added = []
        for branch in branches:
            was_added, number = branch_place(branch.path)
            if was_added:
                added.append(branch)
            else:
                self._withheld[number if branch.identity is None else branch.identity] = branch
        return added

    def take(self) -> r.Pulled:
        items, identities = self.items, list(self._identities)
        if not (seen := self._join.barrier.seen).isdisjoint(identities):  # a branch has added one meanwhile
            items = [item for item, identity in zip(items, identities, strict=True) if identity not in seen]
            identities = [identity for identity in identities if identity not in seen]
        pulled = r.Pulled(self._join.node.path, items, self.ended_unrecorded, 0, identities)
        self.items, self._identities, self._bytes, self.ended_unrecorded = [], {}, 0, False
        return pulled

    @property
    def is_resting(self) -> bool:
        return self._resting is not None and not self._resting.done()

    def go_on(self) -> None:
        if self._resting is not None and self._join.room() > 0:
            resolve(self._resting)

    def stop(self) -> None:
        if not (self._stopped or self._join.closed):
            self._stopped = True
            if self._entered and self._join.task is not None:
                self._join.task.cancel()

    async def read(self, fork: Fork[Any] | None) -> None:
        """With no `fork`, it only sees the calls of an earlier reading to their end."""
        join = self._join
        self._entered = True
        CONTEXT.set(join)
        try:
            if fork is not None and not self._stopped:
                await self._read_all(fork)
        except asyncio.CancelledError as error:
            if not (self._stopped or self._run.is_doomed()):
                self.error = error
        except Exception as error:
            self.error = error
        join.closed = True
        if join.calls is not None or join.node.last_call:
            await join.open_calls().drain(for_good=self._stopped)
        self.finished = True
        join.step_soon()

    async def _read_all(self, fork: Fork[Any]) -> None:
        items = fork.items
        async with contextlib.AsyncExitStack() as stack:
            source: Iterator[Any] | AsyncIterator[Any]
            if isinstance(items, AsyncIterable):
                source = aiter(items)
                if hasattr(source, "aclose"):
                    stack.push_async_callback(source.aclose)
            else:
                source = self._join.rest or iter(items)
            left = len(items) if isinstance(items, list | tuple | range) else None
            if fork.identity is None and self._join.barrier.pulled and self._join.rest is None:
                if not await self._verify(source):
                    left = 0
                elif left is not None:
                    left -= self._join.barrier.pulled
            await self._read_new(source, left, fork.identity is not None)
        for branch in self._withheld.values():
            self._run.write(r.Amended(branch.path, None))
        self.ended_unrecorded = True
        self._join.pull()

    def _encode(self, item: object, number: int) -> bytes:
        try:
            return self._join.signature.form(0).encode(item)
        except EncodingError as error:
            raise EncodingError(f"item {number} of {self._join.state!r}: {error}") from None

    async def _verify(self, source: Iterator[Any] | AsyncIterator[Any]) -> bool:
        """False if a corrected source is shorter than the record."""
        join, run, number = self._join, self._run, 0
        same = join.signature.form(0).same
        async for batch in recorded(run, join.barrier):
            for stored in batch:
                item = await anext(source, END) if isinstance(source, AsyncIterator) else next(source, END)
                if self._corrected:
                    if item is END:
                        return False
                    self._correct(number, self._encode(item, number))
                elif item is END:
                    raise run.mismatch(
                        join.node.path,
                        f"its source now ends after {number} items, but {join.barrier.pulled} are recorded",
                    )
                elif not same(stored, self._encode(item, number)):
                    raise run.mismatch(
                        join.node.path,
                        f"item {number} of its source is not the one that was recorded; "
                        "give the fork an identity= if its source can change",
                    )
                number += 1
        return True

    def _correct(self, key: bytes | int, data: bytes) -> None:
        branch = self._withheld.pop(key, None)
        if branch is not None and branch.status == OPEN:
            if branch.args != (data,):
                self._run.write(r.Amended(branch.path, (data,)))
            self._join.release(branch)

    async def _read_new(self, source: Any, left: int | None, has_identity: bool) -> None:
        join, run = self._join, self._run
        barrier = join.barrier
        is_async = isinstance(source, AsyncIterator)
        while left != 0:
            if self.items and not is_async:
                join.pull()
            while (room := join.room()) <= 0 or self._bytes > _RECORD_BYTES:
                self._resting = run.host.loop.create_future()
                join.step_soon()
                await self._resting
            if run.committer.queued > QUEUE_BYTES:
                await run.committer.room()
                continue
            for _ in range(min(room, _TURN)):
                item = await anext(source, END) if is_async else next(source, END)
                if item is END:
                    return
                data = self._encode(item, barrier.pulled + len(self.items))
                if not has_identity or self._is_new(item, data):
                    self.items.append(data)
                    self._bytes += len(data)
                    join.step_soon()
                if left is not None:
                    left -= 1
                # Added branches may have taken the room while an async source was busy.
                if left == 0 or self._bytes > _RECORD_BYTES or (is_async and join.room() <= 0):
                    break
            else:
                if not is_async:
                    join.pull()
                if join.room() > 0:
                    await asyncio.sleep(0)

    def _is_new(self, item: object, data: bytes) -> bool:
        identity = self._join.identity_of(item)
        assert identity is not None
        if identity in self._join.barrier.seen or identity in self._identities:
            self._correct(identity, data)
            return False
        self._identities[identity] = None
        return True

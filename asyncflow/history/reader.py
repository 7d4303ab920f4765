"""One run's records by sequence number, with the batches read last kept at hand.

It makes one read at a time, for the earliest record that is wanted. So the calls and branches of a rerun, which all ask
at once, share one sweep through the history.
"""

import asyncio
import heapq
from bisect import bisect_right, insort
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import attrs

from asyncflow.core.records import Record, unpack
from asyncflow.errors import StoreError
from asyncflow.stores.protocol import READ_BYTES, Batch

Read = Callable[[str, int, int, bool], Awaitable[list[Batch]]]

_READ_AHEAD = 1000
_KEPT_RECORDS = 10_000


class DamagedHistory(StoreError):
    """Reading again will not help."""


@attrs.define
class Span:
    """A stored batch, decoded."""

    seq: int
    time: float
    size: int
    records: list[Record]

    @property
    def end(self) -> int:
        return self.seq + len(self.records)


class Reader:
    def __init__(self, read: Read, run_id: str) -> None:
        self.run_id = run_id
        self.mark = object()
        self._read = read
        self._spans: dict[int, Span] = {}
        self._starts: list[int] = []
        self._bytes = self._records = 0
        self.bytes_read = self._asked = 0
        self._is_reading = False
        self._queue: list[tuple[int, int, asyncio.Future[None]]] = []

    def keep(self, batches: Iterable[Batch]) -> None:
        if self._bytes > 2 * READ_BYTES or self._records > _KEPT_RECORDS:
            self._spans, self._starts, self._bytes, self._records = {}, [], 0, 0
        for batch in batches:
            if batch.seq in self._spans:
                continue
            try:
                records = unpack(batch.body)
                if len(records) != batch.count:
                    raise StoreError(f"it holds {len(records)} events instead of {batch.count}")
            except StoreError as error:
                raise DamagedHistory(
                    f"the history of run {self.run_id!r} is damaged in the batch at event {batch.seq}: {error}"
                ) from None
            self._spans[batch.seq] = Span(batch.seq, batch.time, len(batch.body), records)
            insort(self._starts, batch.seq)
            self._bytes += len(batch.body)
            self._records += batch.count
            self.bytes_read += len(batch.body)

    def _kept(self, seq: int) -> Span | None:
        index = bisect_right(self._starts, seq)
        span = self._spans[self._starts[index - 1]] if index else None
        return span if span and seq < span.end else None

    def peek(self, seq: int) -> Record | None:
        span = self._kept(seq)
        return span.records[seq - span.seq] if span else None

    async def span(self, seq: int, reverse: bool = False, wanted: int = _READ_AHEAD) -> Span:
        """The batch that holds `seq`. If it must be read, so are about `wanted` records from there on."""
        if (span := self._kept(seq)) is not None:
            return span
        await self._take_turn(seq)
        try:
            if self._kept(seq) is None:
                if self._spans:
                    await asyncio.sleep(0)  # a store in memory never suspends, and a long read must let others run
                self.keep(await self._read(self.run_id, seq, wanted, reverse))
        finally:
            self._pass_turn()
        if (span := self._kept(seq)) is None:
            raise DamagedHistory(f"the history of run {self.run_id!r} lacks event {seq}; it was purged or damaged")
        return span

    async def _take_turn(self, seq: int) -> None:
        if not self._is_reading:
            self._is_reading = True
            return
        turn = asyncio.get_running_loop().create_future()
        self._asked += 1
        heapq.heappush(self._queue, (seq, self._asked, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_turn()
            raise

    def _pass_turn(self) -> None:
        while self._queue:
            if not (turn := heapq.heappop(self._queue)[2]).done():
                turn.set_result(None)
                return
        self._is_reading = False

    async def get(self, seq: int, wanted: int = _READ_AHEAD) -> Record:
        span = await self.span(seq, False, wanted)
        return span.records[seq - span.seq]

    async def forwards(self, after: int, last: int) -> AsyncIterator[list[Record]]:
        while after < last:
            span = await self.span(after + 1)
            yield span.records[after + 1 - span.seq : last + 1 - span.seq]
            after = span.end - 1

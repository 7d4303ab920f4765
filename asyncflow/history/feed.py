"""`run.history()`: a run's events for readers outside it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from asyncflow.codec import Codec
from asyncflow.errors import RunNotFound
from asyncflow.history.events import HistoryEvent
from asyncflow.history.pages import HistoryPage, Tokens, check_page_size, read_events
from asyncflow.history.reader import DamagedHistory, Reader
from asyncflow.stores.protocol import ENDED, Row


class HistoryFeed:
    """Iterate it for events, or its `pages()` for pages. Each iteration starts anew."""

    def __init__(
        self,
        reader: Reader,
        codec: Codec,
        row: Callable[[], Awaitable[Row]],
        page_size: int,
        reverse: bool,
        after: int | None,
        follow: bool,
    ) -> None:
        if follow and reverse:
            raise ValueError("a history can be followed only forwards; drop reverse=True or follow=True")
        if after is not None and (type(after) is not int or after < 0):
            raise ValueError(f"after must be the seq of an event, not {after!r}")
        self._reader, self._codec, self._row = reader, codec, row
        self._size = check_page_size(page_size)
        self._reverse, self._after, self._follow = reverse, after, follow
        self._seen: Row | None = None

    async def __aiter__(self) -> AsyncIterator[HistoryEvent]:
        async for page in self.pages():
            for event in page.events:
                yield event

    async def pages(self) -> AsyncIterator[HistoryPage]:
        row = self._seen = await (self._same(self._seen) if self._seen else self._row())
        if self._reverse:
            seq, step = row.seq if self._after is None else min(self._after - 1, row.seq), -1
        else:
            seq, step = (self._after or 0) + 1, 1
        tokens, pause = Tokens(row.id, row.created), 0.0
        while True:
            stop = 0 if self._reverse else row.seq + 1
            live = self._follow and row.status not in ENDED
            while (stop - seq) * step > 0:
                events = await self._read(row, seq, stop)
                seq, pause = seq + len(events) * step, 0.0
                more = live or seq != stop
                yield HistoryPage(events, tokens.at(seq) if more else None)
            if not live:
                return
            pause = min(pause * 2 + 0.002, 0.1)
            await asyncio.sleep(pause)
            row = await self._same(row)

    async def _same(self, row: Row) -> Row:
        """The run's row as it is now."""
        now = await self._row()
        if now.created != row.created:
            raise RunNotFound(f"run {row.id!r} was purged while its history was read, and its id is now another's")
        return now

    async def _read(self, row: Row, seq: int, stop: int) -> list[HistoryEvent]:
        """The store reads by id, so whatever it gave is good only if the run has not been purged since."""
        before = self._reader.bytes_read
        try:
            events = await read_events(self._reader, self._codec, seq, stop, self._size)
        except DamagedHistory:
            await self._same(row)
            raise
        if self._reader.bytes_read != before:
            await self._same(row)
        return events

"""`run.history()`: a run's events for readers outside it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from asyncflow.codec import Codec
from asyncflow.history.events import HistoryEvent
from asyncflow.history.pages import HistoryPage, check_page_size, read_events, token_for
from asyncflow.history.reader import Reader
from asyncflow.stores.protocol import ENDED, Row


class HistoryFeed:
    """Iterate it for events, or its `pages()` for pages. Each iteration reads anew."""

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
        self._size, self._reverse, self._after, self._follow = (
            check_page_size(page_size),
            reverse,
            after,
            follow,
        )

    async def __aiter__(self) -> AsyncIterator[HistoryEvent]:
        async for page in self.pages():
            for event in page.events:
                yield event

    async def pages(self) -> AsyncIterator[HistoryPage]:
        row = await self._row()
        if self._reverse:
            seq, step = row.seq if self._after is None else min(self._after - 1, row.seq), -1
        else:
            seq, step = (self._after or 0) + 1, 1
        pause = 0.0
        while True:
            stop = 0 if self._reverse else row.seq + 1
            live = self._follow and row.status not in ENDED
            while (stop - seq) * step > 0:
                events = await read_events(self._reader, self._codec, seq, stop, self._size)
                seq, pause = seq + len(events) * step, 0.0
                more = live or seq != stop
                yield HistoryPage(events, token_for(f"{row.created}:{row.id}", seq) if more else None)
            if not live:
                return
            pause = min(pause * 2 + 0.002, 0.1)
            await asyncio.sleep(pause)
            row = await self._row()

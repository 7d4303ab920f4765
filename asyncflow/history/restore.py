"""From a stored history to a run's state."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from asyncflow.core.checkpoint import Loader
from asyncflow.core.events import reindex
from asyncflow.core.fold import apply
from asyncflow.core.records import Record
from asyncflow.core.state import RunState
from asyncflow.history.events import HistoryEvent
from asyncflow.history.pages import HistoryPage, StoredSource
from asyncflow.history.reader import Reader
from asyncflow.history.strategies import OURS, ReadStrategy, checked_pages
from asyncflow.stores.protocol import Checkpoint

_HELD_BYTES = 16 << 20
"""Pages come newest first and are folded oldest first. Past this much, the rest is read forwards."""


def stored_pages(strategy: ReadStrategy, source: StoredSource) -> AsyncGenerator[HistoryPage, None]:
    mark = source.reader.mark
    return checked_pages(
        strategy,
        source,
        source.head,
        lambda event: type(event) is HistoryEvent and event.batch.mark is mark,
    )


async def from_checkpoint(checkpoint: Checkpoint | None) -> RunState:
    loader = Loader()
    for index, piece in enumerate(checkpoint.pieces if checkpoint else ()):
        if index:
            await asyncio.sleep(0)
        if not loader.add(piece):
            break
    return loader.finish() or RunState()


async def catch_up(state: RunState, reader: Reader, last: int) -> RunState:
    async for records in reader.forwards(state.seq, last):
        for record in records:
            apply(state, record)
    return state


async def _newest(strategy: ReadStrategy, source: StoredSource, after: int) -> list[Record]:
    newest: list[Record] = []
    held = 0
    async with contextlib.aclosing(stored_pages(strategy, source)) as pages:
        async for page in pages:
            newest += [event.record for event in page.events if event.seq > after]
            held += sum([event.batch.size_each for event in page.events])
            if page.events[-1].seq <= after + 1 or held > _HELD_BYTES:
                break
    return newest


async def restore(checkpoint: Checkpoint | None, strategy: ReadStrategy, source: StoredSource) -> RunState:
    """Pull pages back to the checkpoint. Whatever the strategy leaves out is read here, so it cannot mislead."""
    state = await from_checkpoint(checkpoint)
    # What a claim has brought needs no reading.
    is_at_hand = type(strategy) in OURS and source.reader.peek(source.head) is not None
    newest = [] if is_at_hand else await _newest(strategy, source, state.seq)
    await catch_up(state, source.reader, source.head - len(newest))
    while newest:
        apply(state, newest.pop())
        if len(newest) % 5000 == 4999:
            await asyncio.sleep(0)
    reindex(state)
    return state

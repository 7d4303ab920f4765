"""When a run gets a checkpoint, and making one without stalling the loop.

One is due once the history has grown by twice what it would take to write, so checkpoints add at
most half to what is written, and resuming reads a few times the live state and no more.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from asyncflow.core import checkpoint
from asyncflow.core.state import RunState
from asyncflow.errors import StoreError
from asyncflow.history.restore import catch_up, from_checkpoint
from asyncflow.stores.protocol import FINAL, Checkpoint

if TYPE_CHECKING:
    from asyncflow.runtime.journal import Journal

FEWEST_RECORDS = 200
ENOUGH_BYTES = 4 << 20
AT_ONCE = 10 * checkpoint.PIECE
"""The most nodes and events to encode in one turn of the loop."""
_LEAST_BYTES = 30
"""What a node or an event takes in a checkpoint."""


def _is_small(state: RunState) -> bool:
    return len(state.nodes) + len(state.first) <= AT_ONCE


class Checkpoints:
    def __init__(self) -> None:
        self._seq = self._size = self._grown = 0
        self._weight = 1
        self._made: Checkpoint | None = None
        self._making = False

    def note(self, last: Checkpoint | None, weight: int, grown: int = 0) -> None:
        self._weight, self._grown = max(weight, 1), grown
        if last is not None:
            self._seq, self._size = last.seq, sum(map(len, last.pieces))

    async def loaded(self, last: Checkpoint | None, state: RunState, grown: int) -> None:
        """Call before anything can change `state`. A large run that parks at once has no other time for one."""
        self.note(last, state.weight, grown)
        if self._is_due(state) and not _is_small(state):
            await self._make_slowly(state)

    def _is_due(self, state: RunState) -> bool:
        if state.seq - self._seq < FEWEST_RECORDS and self._grown < ENOUGH_BYTES:
            return False
        # The last one's size is scaled down if the live state has shrunk since. A large state that has grown has no
        # such measure, and a checkpoint too early would double its memory to save no reading.
        least = 0 if _is_small(state) else _LEAST_BYTES * state.weight
        return self._grown >= 2 * max(least, self._size * min(1.0, state.weight / self._weight))

    def offer(self, run: Journal, sealed: int, size: int) -> Checkpoint | None:
        """The checkpoint, if any, to go with an append of `size` bytes that ends at `sealed`."""
        self._grown += size
        state = run.state
        if self._is_due(state) and self._made is None and not self._making and run.status not in FINAL:
            if _is_small(state):
                self._made = Checkpoint(state.seq, list(checkpoint.pieces(state)))
                self.note(self._made, state.weight)
            elif not run.fenced:
                self._making = True
                # The copy is folded from the store, so it waits for the append that is being sealed.
                run.host.loop.call_soon(run.after, lambda: self._begin_aside(run))
        if self._made is None or self._made.seq > sealed:
            return None
        made, self._made = self._made, None
        return made

    def _begin_aside(self, run: Journal) -> None:
        run.host.spawn(self._make_aside(run), run.host.context.copy())

    async def _make_aside(self, run: Journal) -> None:
        """A large state cannot hold still for the loop's turns, so a copy is folded from the store."""
        try:
            state = await from_checkpoint(await run.host.store.checkpoint(run.id))
            if not run.fenced:
                await catch_up(state, run.host.reader(run.id), run.stored)
            await self._make_slowly(state, lambda: run.fenced)
            if not run.fenced:
                run.flush()
        except StoreError:
            self._grown = 0
        finally:
            self._making = False

    async def _make_slowly(self, state: RunState, is_moot: Callable[[], bool] = lambda: False) -> None:
        made = Checkpoint(state.seq, [])
        for piece in checkpoint.pieces(state):
            made.pieces.append(piece)
            await asyncio.sleep(0)
            if is_moot():
                return
        self._made = made
        self.note(made, state.weight)

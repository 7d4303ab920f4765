"""Which children of a run that has been woken are still going, found out with one query for them all.

A run rests only once it has made sure that each child it awaits exists and is the run that it asked for. A crash may
have cut that short for any call recorded since, so nothing is said of those.
"""

import asyncio
import math

from asyncflow.core.state import Node
from asyncflow.stores.protocol import Store


class UnfinishedChildren:
    def __init__(self, store: Store, parent: str, rested_at: int) -> None:
        self._store, self._parent, self._rested_at = store, parent, rested_at
        self._rows: dict[str, tuple[str, int]] | None = None
        """The machine of each, and the length of its history."""
        self._ended: set[str] = set()
        """Those that ended while the store was being asked."""
        self._asking = asyncio.Lock()

    async def goes_on(self, call: Node, id: str, read: float = math.inf) -> bool:
        """True if the child's end has yet to be told to its parent, and will be, and it has no record after `read`."""
        if call.added > self._rested_at or call.corrected:
            return False
        if self._rows is None:
            async with self._asking:
                if self._rows is None:
                    rows = await self._store.watched_by(self._parent)
                    self._rows = {row.id: (row.machine, row.seq) for row in rows if row.id not in self._ended}
                    self._ended.clear()
        machine, seq = self._rows.pop(id, (None, 0))
        return machine == call.task and seq <= read

    def note_end(self, id: str) -> None:
        if self._rows is not None:
            self._rows.pop(id, None)
        elif self._asking.locked():
            self._ended.add(id)

"""What loops consumed in their earlier rounds, which a run's state forgets and a repair may have to give back."""

import msgspec

from asyncflow.core import records as r
from asyncflow.core.fold import apply
from asyncflow.core.repair import Repair, is_void, undone_by
from asyncflow.core.state import RunState
from asyncflow.history.reader import Reader


class EarlierRounds:
    """Folds a history from its start, and only if that is needed. A second question goes on from the first."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._state = reader, RunState()
        self._consumed: dict[str, list[tuple[str, r.Occurrence]]] = {}

    async def completed(self, record: Repair, state: RunState) -> Repair:
        """The repair, with the events that it gives back from the forgotten rounds of the loops that it restarts."""
        if isinstance(record, r.Retried):
            return record
        undone = undone_by(state, record)
        loops = [
            path
            for path, since in undone.items()
            if not since and any(undone.get(source) != 0 for source in state.nodes[path].heard or ())
        ]
        if loops:
            await self._catch_up(state.seq)
        consumed = [each for path in loops for each in self._consumed[path]]
        returned = [(name, each) for name, each in consumed if not is_void(undone, each.source, each.seq)]
        return msgspec.structs.replace(record, returned=returned)

    async def _catch_up(self, last: int) -> None:
        state = self._state
        async for records in self._reader.forwards(state.seq, last):
            for record in records:
                if isinstance(record, r.Looped) and record.forgets and (node := state.nodes[record.path]).consumed:
                    if not node.heard:
                        self._consumed[node.path] = []  # it is new, or has started over
                    self._consumed[node.path] += node.consumed
                apply(state, record)

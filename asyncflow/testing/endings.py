"""How a run ended, or that it never will."""

from typing import Any

import attrs

from asyncflow.client.run import Run
from asyncflow.core.records import Closed
from asyncflow.errors import RunCancelled, RunFailed
from asyncflow.stores.protocol import Store
from asyncflow.testing.clock import VirtualClock


@attrs.frozen(eq=False)
class Ending:
    words: str
    """What completes the sentence "the run ..." in a report."""
    ended: bool = True
    result: Any = None
    stored: dict[str, bytes | None] | None = None
    """A completed run's outputs. They match where `==` does not: for NaN, and for classes with no `__eq__`."""

    def is_like(self, other: "Ending") -> bool:
        if self.stored is None or other.stored is None:
            return self.words == other.words
        return self.stored == other.stored or bool(self.result == other.result)


async def ending_of(run: Run[Any], store: Store, clock: VirtualClock) -> Ending:
    """Let time skip until the run ends, is blocked, or waits for what cannot come."""
    async with clock.skipping():
        while True:
            before = clock.time()
            if not await clock.settle(1.0):
                continue
            (row,) = await store.get([run.id])
            if row.status == "blocked":
                return Ending(f"is blocked: {row.reason}", ended=False)
            if row.status not in ("running", "waiting"):
                break
            if row.status == "waiting" and clock.time() == before and clock.next_timer() is None:
                return Ending(f"waits for ever: {(await run.describe()).reason}", ended=False)
    try:
        result = await run.result()
    except RunFailed as error:
        return Ending(f"failed: {error.failure}")
    except RunCancelled:
        return Ending("was cancelled")
    closed = [event.record async for event in run.history(after=row.seq - 1)][-1]
    assert isinstance(closed, Closed)
    stored = {name: output.value for name, output in closed.outputs.items()}
    return Ending(f"completed with {result!r}", result=result, stored=stored)

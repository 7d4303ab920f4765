"""Delivering a real cancel to an attempt: once, after its calls have stopped, and at the same await on every rerun."""

import asyncio
from collections.abc import Callable

from asyncflow.core import records as r
from asyncflow.runtime.replay.calls import Calls

_PATIENCE = 1.0
"""Seconds that a cancel waits for a rerun, which is awaiting a call, to get as far as it was."""


class Cancellation:
    delivered = False
    _refused = _checking = False
    _patience: asyncio.TimerHandle | None = None

    def __init__(self, calls: Calls, release_slots: Callable[[], None]) -> None:
        self._calls, self._release_slots = calls, release_slots

    @property
    def is_overdue_soon(self) -> bool:
        return self._patience is not None and not self.delivered

    def check(self, refused: bool) -> None:
        self._refused |= refused
        if not (self.delivered or self._checking):
            self._checking = True
            self._calls.order.defer(self._deliver)

    def _deliver(self, out_of_patience: bool = False) -> None:
        self._checking = False
        calls, order, run = self._calls, self._calls.order, self._calls.run
        node, task, nodes = calls.caller.node, calls.caller.task, run.state.nodes
        if self.delivered or calls.closed or run.has_left or task is None:
            return
        if any(nodes[path].cancelled or path in order.waiting for path in calls.running):
            self._release_slots()  # they may need the slot to clean up
            return
        before = node.interrupted or run.state.seq + 1
        behind = any(path in nodes and nodes[path].added < before for path in order.unasked)
        if behind and not (self._refused or out_of_patience):
            if order.waiting and self._patience is None:
                self._patience = run.services.loop.call_later(_PATIENCE, self._deliver, True)
            return
        self.delivered = True
        if not node.interrupted:
            run.record(r.Interrupted(node.path))
        task.cancel()
        order.cancel_waiters()

    def stop(self) -> None:
        if self._patience is not None:
            self._patience.cancel()

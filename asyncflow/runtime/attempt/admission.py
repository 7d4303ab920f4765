"""What an attempt must have before its code runs, always taken in this order:

1. its task's `limit` and `rate`, which it awaits without holding anything else;
2. a place in its pool, unless it runs on the loop, once any thread of an earlier try at the same work has ended;
3. one of the worker's `concurrency` slots;
4. and then the clock of its `timeout` starts.

While it awaits a durable call it keeps only the first, and its clock stands still.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from asyncflow.machine.signature import Signature
from asyncflow.reactors.engine import Slot
from asyncflow.runtime.attempt.time_limit import TimeLimit
from asyncflow.runtime.run.run import OwnedRun
from asyncflow.runtime.shared.limits import Gate


class Admission:
    pool_slot: Slot | None = None
    time_limit: TimeLimit | None = None
    awaiting = 0
    """How many durable calls the attempt's tasks await."""
    waits_for_limit = waits_for_slot = False
    _has_slot = _is_over = False
    _gate: Gate | None = None
    _work = ""
    """The attempt's idempotency key, if it may run on a thread."""

    def __init__(self, run: OwnedRun, signature: Signature) -> None:
        self._run, self._signature = run, signature

    def enter_at_once(self) -> bool:
        """The commonest case, which needs no await."""
        if self._signature.on_loop and not self._signature.gated:
            self._has_slot = self._run.services.slots.take()
        return self._has_slot

    async def enter(self, limit_key: Callable[[], bytes], work: Callable[[], str]) -> None:
        if not self._signature.on_loop:
            self._work = work()
        if self._signature.gated:
            await self._pass_gate(limit_key())
        await self.take_slots()

    async def _pass_gate(self, key: bytes) -> None:
        """A run stays in memory while it queues for a limit or counts against one."""
        run, task = self._run, self._signature.task
        gate = run.services.gates.of(task, key, task.limit, task.rate)
        self.waits_for_limit = True
        run.pin()
        try:
            await gate.enter()
            self._gate = gate
        finally:
            self.waits_for_limit = False
            if self._gate is None:
                run.unpin()
            run.wake(urgent=True)
        if task.limit is None:
            self.leave_gate()

    async def take_slots(self) -> None:
        services, slot = self._run.services, None
        if not self._signature.on_loop:
            if thread := services.pools.lingering.get(self._work):
                await asyncio.shield(thread)
            slot = await services.pools.pool_for(self._signature).slot()
        self.waits_for_slot = True
        try:
            await services.slots.acquire()
        except BaseException:
            if slot is not None:
                slot.release()
            raise
        finally:
            self.waits_for_slot = False
        if self._has_slot or self.awaiting or self._is_over:  # a helper task got there first
            services.slots.release()
            if slot is not None:
                slot.release()
            return
        self._has_slot, self.pool_slot = True, slot
        if self.time_limit is not None:
            self.time_limit.go()

    def start_clock(self, task: asyncio.Task[Any], seconds: float, is_working: Callable[[], bool]) -> None:
        self.time_limit = TimeLimit(task, seconds, is_working)
        self.time_limit.go()

    def release_slots(self) -> None:
        if self.time_limit is not None:
            self.time_limit.halt()
        if self._has_slot:
            self._has_slot = False
            self._run.services.slots.release()
            if self.pool_slot is not None:
                self.pool_slot.release()
                self.pool_slot = None

    def yield_slot(self) -> None:
        """Give up the worker's slot though the code is running, with its clock still going."""
        if self._has_slot and self.pool_slot is None:
            self._has_slot = False
            self._run.services.slots.release()

    def pause(self) -> None:
        self.awaiting += 1
        self.release_slots()
        if self.time_limit is not None:
            self.time_limit.sample_if_helper()

    def resume(self, may_wait: bool) -> bool:
        """False if `take_slots` must be awaited before going on."""
        self.awaiting -= 1
        if self.awaiting or self._is_over or self._has_slot:
            return True
        if self._signature.on_loop and self._run.services.slots.take():
            self._has_slot = True
        elif may_wait:
            return False
        if self.time_limit is not None:
            self.time_limit.go()
        return True

    def end(self) -> None:
        """Its code has ended. It counts against its limit until its calls have too."""
        self._is_over = True
        if self.time_limit is not None:
            self.time_limit.stop_sampling()
        self.release_slots()

    def leave_gate(self) -> None:
        if (gate := self._gate) is not None:
            thread = self._run.services.pools.lingering.get(self._work)
            gate.leave() if thread is None else thread.add_done_callback(lambda _: gate.leave())
            self._gate = None
            self._run.unpin()

"""The runs that a worker holds: which are active, which wait, and when those park."""

import asyncio
import functools
import time
from collections.abc import Mapping
from typing import Protocol

from asyncflow.runtime.attempt.attempt import Attempt
from asyncflow.runtime.run.run import WAITING, OwnedRun
from asyncflow.runtime.run.scheduler import Scheduler
from asyncflow.runtime.shared.services import Services
from asyncflow.runtime.worker.quarantine import Quarantine
from asyncflow.runtime.worker.queues import Queue
from asyncflow.runtime.worker.resident import Resident


class Listener(Protocol):
    def on_room(self) -> None: ...
    def on_timer(self, run: OwnedRun) -> None: ...
    def on_gone(self, run: Resident, released: bool) -> None: ...


class RunTable:
    _served = 0

    def __init__(self, services: Services, queues: Mapping[str, Queue], listener: Listener) -> None:
        self._services, self._queues, self._listener = services, queues, listener
        self.runs: dict[str, Resident] = {}
        self.quarantine = Quarantine()
        self._waiting: dict[str, float] = {}
        """Since when each waiting run has waited, oldest first."""
        self._pinned: set[str] = set()
        """Waiting runs that cannot park."""
        self._unsettled: dict[OwnedRun, None] = {}
        self._unwinding: set[Scheduler] = set()
        """Those of runs that have left, while their cancelled tasks have yet to end."""

    def hold(self, id: str, queue: str, epoch: int, seq: int, local: bool = False) -> Resident:
        if id in self.runs:
            self.drop(id)
        run = self.runs[id] = Resident(self._services, self, self._queues[queue], id, epoch, seq, local)
        return run

    def drop(self, id: str) -> None:
        """The run has been taken from this worker."""
        if run := self.runs.get(id):
            run.journal.drop(accepted=False)

    # Room.

    @property
    def active(self) -> int:
        return len(self.runs) - len(self._waiting) - len(self._pinned)

    def room(self) -> int:
        """How many more runs to take on. Those that wait use no slots, and have a limit of their own."""
        if self._services.draining or self.quarantine.bars_claims():
            return 0
        return self._services.settings.concurrency - len(self.runs) + len(self._waiting) + len(self._pinned)

    def may_squeeze_in(self) -> bool:
        """Runs that seem busy but use no slots must not keep out those that they are waiting for."""
        services = self._services
        is_taking = not (services.draining or self.quarantine.bars_claims())
        return is_taking and bool(services.slots.free) and self.active < 4 * services.window

    # As the holder of its runs.

    def recheck(self, run: OwnedRun) -> None:
        self._unsettled[run] = None

    def on_rest(self, run: OwnedRun, only_timers: bool) -> None:
        services, due = self._services, run.journal.due
        park_after = services.settings.park_after
        far_off = only_timers and due is not None and due - services.clock.time() > park_after
        self.quarantine.acquit(run)
        if run.pins and not services.draining:
            self._pinned.add(run.id)
        elif services.draining or far_off or not park_after:
            run.park()
        else:
            self._waiting[run.id] = time.monotonic()
        if len(self._waiting) > services.tuning.most_waiting:
            self.runs[next(iter(self._waiting))].park()
        self._listener.on_room()

    def on_wake(self, run: OwnedRun) -> None:
        self._waiting.pop(run.id, None)
        self._pinned.discard(run.id)

    def on_timer(self, run: OwnedRun) -> None:
        self._listener.on_timer(run)

    def on_leave(self, run: OwnedRun, unwinding: bool) -> None:
        self._waiting.pop(run.id, None)
        self._pinned.discard(run.id)
        self._unsettled.pop(run, None)
        self.quarantine.acquit(run)
        if unwinding:
            self._unwinding.add(run.scheduler)
            run.scheduler.when_drained(functools.partial(self._unwinding.discard, run.scheduler))

    def on_gone(self, run: OwnedRun, released: bool) -> None:
        if self.runs.get(run.id) is run:
            self._listener.on_gone(self.runs.pop(run.id), released)

    # What is done to them all.

    def tick(self) -> None:
        for run in self.runs.values():
            run.journal.catch_up()
        self.check_unsettled()
        slots, served = self._services.slots, self._served
        self._served = slots.served
        if slots.is_contended and slots.served == served:
            self._break_deadlock()
        parked_since = time.monotonic() - self._services.settings.park_after
        while self._waiting and self._waiting[id := next(iter(self._waiting))] <= parked_since:
            self.runs[id].park()

    def check_unsettled(self) -> None:
        unsettled, self._unsettled = self._unsettled, {}
        for run in unsettled:
            run.check_rest(however_wide=True)

    def attempts(self) -> list[Attempt]:
        """It may be asked from another thread."""
        members = [each for run in list(self.runs.values()) for each in list(run.scheduler.members.values())]
        return [each for each in members if isinstance(each, Attempt)]

    def _break_deadlock(self) -> None:
        """Those who only wait for a lock give up their slots, as its holder may be queueing for one."""
        attempts = self.attempts()
        if any(attempt.is_queued_midway() for attempt in attempts):
            for attempt in attempts:
                attempt.yield_slot_if_locked_out()

    def park_those_at_rest(self) -> None:
        for run in list(self.runs.values()):
            run.park() if run.phase is WAITING else run.check_rest()

    def hand_back(self) -> None:
        for run in list(self.runs.values()):
            if run.phase is WAITING:
                run.park()
            run.hand_back()

    async def drain(self, *others: Scheduler) -> int:
        """Wait a little for cancelled code to unwind. Gives the number of tasks that will not."""
        for patience in (0.5, 0.25):
            deadline = asyncio.get_running_loop().time() + patience
            for scheduler in [*self._unwinding, *others]:
                await scheduler.drain(deadline)
            for scheduler in [*self._unwinding, *others]:
                scheduler.cancel()
        await asyncio.sleep(0)
        return sum([scheduler.unfinished for scheduler in self._unwinding])

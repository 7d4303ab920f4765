"""An open runtime: the runs that it holds, what they share, and the one task that supervises it all."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Coroutine
from typing import Any

import anyio

from asyncflow.client.catalogue import Catalogue
from asyncflow.client.client import CLOSING_SECONDS
from asyncflow.client.committer import patiently
from asyncflow.client.connection import Claim, Connection, fresh_id
from asyncflow.clock import Clock
from asyncflow.core.fold import apply
from asyncflow.core.records import Record, Reported, encode
from asyncflow.errors import StoreError
from asyncflow.history.strategies import TaskList
from asyncflow.logs import log
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.plan import Plan
from asyncflow.runtime import remote
from asyncflow.runtime.attempt import Attempt
from asyncflow.runtime.journal import Journal
from asyncflow.runtime.keeper import Keeper
from asyncflow.runtime.limits import Gates
from asyncflow.runtime.mailbox import cancels
from asyncflow.runtime.offloop import OffLoop
from asyncflow.runtime.poller import Poller
from asyncflow.runtime.quarantine import Quarantine
from asyncflow.runtime.resident import Resident
from asyncflow.runtime.scope import Scope
from asyncflow.runtime.settings import Settings
from asyncflow.stores.protocol import MAIL_LIMIT, UNLISTED, Batch, Create, Row, Send, Store
from asyncflow.waiting import Slots, lazy_task, resolve

TICK = 0.1
MOST_IDLE = 2000
"""Waiting runs to keep in memory. Past this the oldest park early."""
WINDOW = 1000
"""The least number of branches that a fork with no `limit` keeps in progress."""
_PURGE_ROWS = 1000


def _queues(catalogue: Catalogue, settings: Settings) -> dict[str, tuple[Plan, TaskList]]:
    """What is claimed here, by its name in the store: machines' runs, and their tasks on other lists."""
    machines, served = catalogue.hosted.values(), settings.task_lists
    lists = sorted({task.task_list for machine in machines for task in machine.tasks.values() if task.task_list})
    queues = {}
    for machine in machines:
        if not machine.states or (settings.leftovers and UNLISTED in machine.name):  # a schedule's ticks
            continue
        names = {remote.queue_name(machine.name, name): name for name in lists if UNLISTED not in machine.name}
        for queue, name in {**names, machine.name: machine.task_list}.items():
            if name in served:
                queues[queue] = catalogue.plan(machine), served[name]
    return queues


class Host(Connection):
    def __init__(self, store: Store, catalogue: Catalogue, clock: Clock, settings: Settings) -> None:
        super().__init__(store, catalogue.codec, clock, settings.telemetry)
        self.catalogue, self._settings = catalogue, settings
        self.resources, self.window = settings.resources, max(settings.concurrency, WINDOW)
        self.queues = _queues(catalogue, settings)
        self.gates = Gates(clock)
        self.quarantine = Quarantine()
        self.stand_in = functools.cache(remote.stand_in)
        self.context = contextvars.copy_context()
        """What top-level states start from: the context in which the runtime was entered."""
        self.context.run(CONTEXT.set, None)
        self.slots = Slots(settings.concurrency)
        self.runs: dict[str, Resident] = {}
        self.idle: dict[str, float] = {}
        """Since when each waiting run has waited, oldest first."""
        self.pinned: set[str] = set()
        """Waiting runs that cannot park."""
        self.unflushed: dict[Journal, None] = {}
        self.restless: dict[Resident, None] = {}
        """Runs to look at again, as their code may come to rest without telling anyone."""
        self.draining = False
        self._poller = Poller(self)
        self.off_loop = OffLoop(settings.pools)
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop = self.loop.create_future()
        self._emptied = self.loop.create_future()
        self.committer.after_error, self.committer.stays = self._resync, True

    async def open(self, lease: float | None = None) -> None:
        await super().open(self._settings.lease)
        try:
            await self.store.enrol(list(self.queues), self._settings.leftovers)
        except BaseException:
            await self.close(0)
            raise
        self._driving = contextlib.ExitStack()
        self._driving.enter_context(self.clock.driving(self._settled))
        self.supervisor = lazy_task(self.loop, self._supervise(), self.context.copy(), "asyncflow")

    # The supervisor.

    async def _supervise(self) -> None:
        keeper = Keeper(self.store.renew, self._settings.lease, self._name_of)
        try:
            with self._driving:
                async with anyio.create_task_group() as services:
                    services.start_soon(self._poller.serve)
                    services.start_soon(self._tick, keeper)
                    if self._settings.retention is not None:
                        services.start_soon(self._purge, self._settings.retention)
                    await self._stop
                    await self._drain()
                    self._hand_back()
                    services.cancel_scope.cancel()
        finally:
            self._hand_back()
            self._poller.alarm.move(None)
            try:
                await self.committer.close(CLOSING_SECONDS)
                await self._reap()
            finally:
                keeper.stop()
                await self.close(0)

    def spawn(self, work: Coroutine[Any, Any, None], context: contextvars.Context | None) -> asyncio.Task[None]:
        return self.track(lazy_task(self.loop, work, context))

    def track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        """Closing waits for the task. An attempt needs this only once its run has let go of it."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self, at_once: bool = False) -> None:
        resolve(self._stop)
        if at_once:
            resolve(self._emptied)

    def is_cancelled(self) -> bool:
        return self.supervisor.cancelling() > 0

    async def _drain(self) -> None:
        self.draining = True
        for run in list(self.runs.values()):
            run.park() if run.idle else run.check_idle_soon()
        if self.runs:
            await asyncio.wait([self._emptied], timeout=self._settings.grace)

    def _hand_back(self) -> None:
        self.draining = True
        for run in list(self.runs.values()):
            if run.idle:
                run.park()
            run.leave("running", due=0.0)

    async def _reap(self) -> None:
        """Wait a little for cancelled code to unwind. What will not is left behind, and can write nothing."""
        for patience in (0.5, 0.25):
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=patience)
            for task in self._tasks:
                task.cancel()
        await asyncio.wait([self.spawn(self.off_loop.threads.aclose(), None)], timeout=0.25)
        if left := sum(not task.done() for task in self._tasks):
            log.warning("%d state(s) did not stop when the runtime closed; what they do is not recorded", left)

    async def _tick(self, keeper: Keeper) -> None:
        while True:
            await asyncio.sleep(min(TICK, self._settings.lease / 3))
            now = keeper.beat = time.monotonic()
            self._poller.tick()
            for journal in list(self.unflushed):
                journal.flush()
            self._look_again()
            if self.slots.is_stuck():
                self._break_deadlock()
            while self.idle and now - self.idle[id := next(iter(self.idle))] >= self._settings.park_after:
                self.runs[id].park()

    def _break_deadlock(self) -> None:
        attempts = [each for run in self.runs.values() for each in run.live.values() if isinstance(each, Attempt)]
        if any(attempt.is_queued_midway for attempt in attempts):
            for attempt in attempts:
                attempt.yield_slot()

    def _look_again(self) -> None:
        restless, self.restless = self.restless, {}
        for run in restless:
            run.check_idle_soon(however_wide=True)

    async def _purge(self, retention: float) -> None:
        while True:
            while await patiently(self.store.purge, self.clock.time() - retention, _PURGE_ROWS):
                await asyncio.sleep(0)
            await asyncio.sleep(TICK * 2)

    async def _settled(self) -> int:
        """Give the count of commits, once nothing here can move until time passes or something comes from outside."""
        self._poller.poke()
        spins = 0
        while not self.draining and (self.committer.busy or self.active or not self._poller.is_current()):
            if (spins := spins + 1) % 20 == 0:
                self._look_again()
            await asyncio.sleep(0 if spins < 300 else 0.001)
        return self.committer.commits

    def _name_of(self, task: asyncio.Task[Any]) -> str | None:
        for run in list(self.runs.values()):
            for each in list(run.live.values()):
                if isinstance(each, Scope) and each.task is task:
                    return f"state {each.state!r} of run {run.id!r}"
        return None

    # Runs coming and going.

    @property
    def active(self) -> int:
        return len(self.runs) - len(self.idle) - len(self.pinned)

    def room(self) -> int:
        """How many more runs to take on. Those that wait use no slots, and have a limit of their own."""
        if self.draining or self.quarantine.bars_claims():
            return 0
        return self._settings.concurrency - self.active

    def may_squeeze_in(self) -> bool:
        """Runs that seem busy but use no slots must not keep out those that they are waiting for."""
        return (
            bool(self.slots.free)
            and self.active < 4 * self.window
            and not (self.draining or self.quarantine.bars_claims())
        )

    def post(self, id: str, record: Reported) -> None:
        body = encode(record)
        sent = self.committer.enqueue(Send(id, fresh_id(), body, self.clock.time()), len(body), self.stirred)
        sent.add_done_callback(asyncio.Future.exception)

    async def read_patiently(self, id: str, seq: int, limit: int, reverse: bool) -> list[Batch]:
        return await patiently(self.store.read, id, seq, limit, reverse)

    def hosted(self, machine: str) -> Plan | None:
        return self.queues[machine][0] if machine in self.queues else None

    def claim(self, machine: str) -> Claim | None:
        # A task for a list goes to the store even if this worker serves that list, so that all of them share.
        plan = None if UNLISTED in machine or self._settings.leftovers else self.hosted(machine)
        return (plan, self._adopt) if plan is not None and self.room() > self.committer.requests else None

    def _adopt(self, create: Create, records: list[Record]) -> None:
        run = self._hold(create.id, create.machine, create.epoch, len(records))
        run.local = True
        for record in records:
            apply(run.state, record)
        if self.draining:
            run.leave("running", due=0.0)
        else:
            run.react()

    def take(self, row: Row) -> Resident:
        return self._hold(row.id, row.machine, row.epoch, row.seq)

    def _hold(self, id: str, machine: str, epoch: int, seq: int) -> Resident:
        if id in self.runs:
            self.seized(id)
        run = self.runs[id] = Resident(self, id, machine, epoch, seq)
        return run

    def holds(self, id: str) -> bool:
        return id in self.runs

    def stirred(self) -> None:
        self._poller.poke()

    def seized(self, id: str) -> None:
        if run := self.runs.get(id):
            run.drop(accepted=False)

    async def flush(self, id: str) -> None:
        if (run := self.runs.get(id)) is not None and run.stored < run.state.seq:
            run.flush()
            seq = run.state.seq
            await self.committer.until(lambda: run.stored >= seq or self.runs.get(id) is not run)

    def ring(self, run: Resident) -> None:
        self._poller.ringing[run] = None
        self._poller.poke()

    def rests(self, run: Resident, only_timers: bool) -> None:
        park_after = self._settings.park_after
        far_off = only_timers and run.due is not None and run.due - self.clock.time() > park_after
        if run.pins and not self.draining:
            self.pinned.add(run.id)
        elif self.draining or far_off or not park_after:
            run.park()
        else:
            self.idle[run.id] = time.monotonic()
        if len(self.idle) > MOST_IDLE:
            self.runs[next(iter(self.idle))].park()
        if self._poller.backlog:
            self._poller.poke()

    def stirs(self, id: str) -> None:
        self.idle.pop(id, None)
        self.pinned.discard(id)

    def lost_or_released(self, run: Resident, accepted: bool) -> None:
        self.unflushed.pop(run, None)
        if self.runs.get(run.id) is not run:
            return
        del self.runs[run.id]
        self._poller.finished(run.queue)
        if not accepted:
            self.watch.tell(run.id, None)
            self._resync()
        elif run.closed is not None:
            self.watch.tell(run.id, run.closed)
            if run.state.parent in self.runs and run.closed.status == "completed":
                for child in self.runs[run.state.parent].children.get(run.id, ()):
                    child.completion = run.closed
            if self.telemetry is not None and UNLISTED not in run.state.machine:
                self.telemetry.run_ended(run.plan.name, run.closed.status)
        elif run.status == "blocked" and not self.draining:
            self.spawn(self._repeat_cancels(run.id), None)
        elif run.due is not None and not self.draining:
            self._poller.wake_at(run.due)
        if self._poller.backlog or run.missed_mail or (run.closed and run.state.parent):
            self._poller.poke()
        if self.draining and not self.runs:
            resolve(self._emptied)

    async def _repeat_cancels(self, id: str) -> None:
        """A cancel lifts a run's refusals, but not the one that was being committed as it landed."""
        for cancel in cancels(await patiently(self.store.inbox, id, MAIL_LIMIT)):
            with contextlib.suppress(StoreError):  # this runtime has closed, and its refusal has lapsed
                await self.send(id, cancel, f"{UNLISTED}repeated {cancel.force}", None)

    def _resync(self) -> None:
        self._poller.resync = True
        self._poller.poke()

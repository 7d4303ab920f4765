"""One try at one state, call or branch, in an asyncio task of its own.

- It holds a slot only while its own code runs, and only that time counts towards its timeout.
- A real cancel reaches it once, after the calls beneath it have stopped, at the same await on every rerun.
- Once its run is fenced, nothing that it returns, raises or adds is recorded.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncflow.client.committer import QUEUE_BYTES
from asyncflow.client.telemetry import Outcome
from asyncflow.core import records as r
from asyncflow.core.state import BRANCH, CALL, STATE, Node
from asyncflow.errors import Skip, UsageError
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.signature import Signature
from asyncflow.reactors.engine import Slot
from asyncflow.runtime import arguments, outcomes
from asyncflow.runtime.idleness import awaited_by, is_locked_out
from asyncflow.runtime.limits import Gate
from asyncflow.runtime.offloop import call_in
from asyncflow.runtime.scope import Scope
from asyncflow.runtime.time_limit import TimeLimit
from asyncflow.waiting import lazy_task

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident

Ended = Callable[[Node, r.Record | None], None]
"""Told of the record that settled the node, or None if a branch stood down before it began."""

_CANCEL_PATIENCE = 1.0


class _Refused(Exception):
    """Carries an error that a retry would only repeat."""


class Attempt(Scope):
    _napping = _queueing = _slotless = _checking = False

    def __init__(self, run: Resident, node: Node, parent: Scope | None, signature: Signature, ended: Ended) -> None:
        Scope.__init__(self, run, node, parent)
        if signature.task_list is not None and signature.task_list != run.task_list.name:
            signature = run.host.stand_in(signature)
        self.signature, self._ended = signature, ended
        self.tag = ""
        """The task's name, where the path does not give it."""
        self.shared: r.Args = ()
        self.time_limit: TimeLimit | None = None
        self.awaiting = 0
        """How many durable calls its tasks await."""
        self._entered = self._began = self._holding = False
        self._gate: Gate | None = None
        self._pool_slot: Slot | None = None
        self._patience: asyncio.TimerHandle | None = None

    def start(self, context: contextvars.Context | None = None) -> None:
        self.run.live[self.node.path] = self
        self.task = lazy_task(self.run.host.loop, self._execute(), context)

    async def _execute(self) -> None:
        run, node, signature = self.run, self.node, self.signature
        host = run.host
        self._entered, self._context = True, contextvars.copy_context()
        value = error = observed = None
        try:
            if node.failures or node.round or node.cancelled or host.committer.queued > QUEUE_BYTES:
                await self._prepare()
            if signature.gated:
                await self._pass_gate()
            if host.slots.free and signature.on_loop and not signature.gated:
                host.slots.free -= 1
                self._holding = True
            else:
                await self.take_slots()
                if self._should_stand_down():
                    self._release()
                    self._leave_gate()
                    return self._finish(None)
            CONTEXT.set(self)
            self._began = True
            if (ambient := sys.exception()) is not None:
                self.ambient = ambient
            if host.telemetry is not None:
                carrier = None if self.parent else run.state.trace or {}
                observed = host.telemetry.attempt_began(run.plan.name, signature.name, self, carrier)
            if node.cancelled:
                self.on_cancel()
            args, kwargs = self._arguments()
            if node.kind == STATE and run.plan.has_conditions and not node.children:
                await self._check_when()
            if signature.timeout is not None:
                self.time_limit = TimeLimit(self, signature.timeout)
                self.time_limit.go()
            if self._pool_slot is None or (signature.is_async and self._pool_slot.on_loop):
                value = await signature.fn(*args, **kwargs)
            else:
                value = await call_in(self._pool_slot, self, args, kwargs)
        except BaseException as raised:
            if isinstance(raised, KeyboardInterrupt) or asyncio.current_task(host.loop) is not self.task:
                raise  # the process is ending, or the coroutine of a dead loop is being closed
            error = raised
        self.closed = True
        self._release()
        try:
            if error is not None:
                run.is_doomed()
            if observed is not None:
                observed(self._outcome(error), error)
            if node.renewed:
                self.open_calls()
            if self.calls is not None and (forgotten := await self.calls.drain()) and error is None:
                error = _Refused(UsageError(f"the call {forgotten!r} was never awaited"))
            if run.fenced:
                return
            if error is None:
                self._finish(outcomes.success(self, value))
            elif isinstance(error, _Refused):
                self._finish(outcomes.failure(self, error.args[0], retry=False))
            else:
                self._finish(outcomes.failure(self, error, retry=True))
        except Exception as fault:
            run.broke(fault)
        finally:
            error = self.task = None  # one refers to this frame, and the other's context to this attempt
            self.calls = self.pending = self.time_limit = None  # they refer to it too
            if self._gate is not None:
                self._leave_gate()

    def _outcome(self, error: BaseException | None) -> Outcome:
        if self.run.fenced:
            return "suspended"
        if isinstance(error, asyncio.CancelledError) and self.node.cancelled:
            return "cancelled"
        return "done" if error is None else "skipped" if isinstance(error, Skip) else "failed"

    async def _pass_gate(self) -> None:
        """A run stays in memory while it queues for a limit or counts against one."""
        run, task, key = self.run, self.signature.task, b""
        if task.per is not None:
            args, kwargs = self._arguments()
            key = run.host.codec.loose(task.per(*(bound := self.signature.bind(args, kwargs)).args, **bound.kwargs))
        gate = run.host.gates.of(task, key, task.limit, task.rate)
        run.pins += 1
        self._queueing = True
        run.check_idle_soon()
        try:
            await gate.enter()
            self._gate = gate
        finally:
            self._queueing = False
            run.pins -= self._gate is None
            if run.idle:
                run.rouse()
                run.flush()
        if task.limit is None:
            self._leave_gate()

    def _leave_gate(self) -> None:
        if self._gate is not None:
            gate, thread = self._gate, self.run.host.off_loop.lingering(self)
            gate.leave() if thread is None else thread.add_done_callback(lambda _: gate.leave())
            self._gate = None
            self.run.pins -= 1

    async def _prepare(self) -> None:
        run, node = self.run, self.node
        resting = node.due is not None and node.due > run.host.clock.time()
        if node.cancelled and not node.interrupted and (resting or not node.children):
            raise asyncio.CancelledError  # no code of its was in progress, so there is nothing to clean up
        if node.parent or node.failures or node.looped is not None:
            await run.durable()
        if not node.cancelled and (resting or (run.host.draining and node.looped is not None and not node.children)):
            self._napping = True
            await run.timers.nap(node)
            self._napping = False
        await run.committer.room()

    def _should_stand_down(self) -> bool:
        node = self.node
        if node.kind != BRANCH or node.children or node.failures or node.cancelled or node.looped is not None:
            return False
        barrier = self.run.state.nodes[node.parent].barrier
        return self.run.host.draining or (barrier is not None and barrier.halted)

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        run, node, signature = self.run, self.node, self.signature
        if node.looped is not None:
            return arguments.stored(run, node, signature, node.looped), {}
        if node.kind == STATE and run.state.origin is None:
            try:
                return arguments.of_state(run, node, signature), {}
            except Exception as error:
                raise _Refused(error) from None
        assert node.args is not None
        values = arguments.stored(run, node, signature, node.args + self.shared, node.keywords)
        if not node.keywords:
            return values, {}
        split = len(values) - len(node.keywords)
        return values[:split], dict(zip(node.keywords, values[split:], strict=True))

    async def _check_when(self) -> None:
        node = self.node
        first_time = not (node.creator or node.looped is not None or self.run.state.origin)
        declared = self.run.plan.machine.states.get(node.task) if first_time else None
        if declared is not None and declared.when is not None:
            verdict = declared.when(*self._arguments()[0])
            if not (await verdict if inspect.isawaitable(verdict) else verdict):
                raise Skip

    def _finish(self, record: r.Record | None) -> None:
        run, node = self.run, self.node
        self.settled = True
        if self._patience is not None:
            self._patience.cancel()
        del run.live[node.path]
        if record is not None:
            run.write(record)
        if type(record) is r.Retrying or type(record) is r.Looped:
            successor = Attempt(run, node, self.parent, self.signature, self._ended)
            successor.tag, successor.shared = self.tag, self.shared
            successor.start(self._context)
            run.react()
        else:
            self._ended(node, record)
            if self.pending is not None or self.calls is not None or node.kind == STATE:
                run.react()

    # Slots.

    async def take_slots(self) -> None:
        host, slot = self.run.host, None
        if not self.signature.on_loop:
            if thread := host.off_loop.lingering(self):
                await asyncio.shield(thread)
            slot = await host.off_loop.pool_for(self.signature).slot()
        self._slotless = True
        try:
            await host.slots.acquire()
        except BaseException:
            if slot is not None:
                slot.release()
            raise
        finally:
            self._slotless = False
        if self._holding or self.awaiting or self.closed:  # a helper task got there first
            host.slots.release()
            if slot is not None:
                slot.release()
            return
        self._holding, self._pool_slot = True, slot
        if self.time_limit is not None:
            self.time_limit.go()

    def _release(self) -> None:
        if self.time_limit is not None:
            self.time_limit.halt()
        if self._holding:
            self._holding = False
            self.run.host.slots.release()
            if self._pool_slot is not None:
                self._pool_slot.release()
                self._pool_slot = None

    def pause(self) -> None:
        self.awaiting += 1
        self._release()
        if self.time_limit is not None and asyncio.current_task(self.run.host.loop) is not self.task:
            self.time_limit.watch()

    def yield_slot(self) -> None:
        """Give up the slot if the state only waits for a lock, whose holder may be queueing for one."""
        if self._holding and self._pool_slot is None and self.task is not None and is_locked_out(self.task):
            self._holding = False
            self.run.host.slots.release()

    @property
    def is_queued_midway(self) -> bool:
        """Whether it queues for a slot, though it or its caller has begun and so may hold a lock."""
        return self._slotless and (self._began or self.node.kind == CALL or self.depth > 2)

    def resume(self, may_wait: bool) -> bool:
        self.awaiting -= 1
        if self.awaiting or self.closed or self._holding:
            return True
        slots = self.run.host.slots
        if slots.free and self.signature.on_loop:
            slots.free -= 1
            self._holding = True
        elif may_wait and not self.node.cancelled:
            return False
        if self.time_limit is not None:
            self.time_limit.go()
        return True

    # Cancelling, stopping and parking.

    def on_cancel(self) -> None:
        if self.told or self.closed or self._checking or not self._entered or self.task is None:
            return
        if not self._began:
            if self._napping or not (self.node.children or self.node.interrupted):
                self.task.cancel()
            return
        self._checking = True
        self.open_calls().turns.defer(self._interrupt)

    def _interrupt(self, out_of_patience: bool = False) -> None:
        self._checking = False
        run, node, calls = self.run, self.node, self.open_calls()
        if self.told or self.closed or run.fenced or self.task is None:
            return
        if any(run.state.nodes[path].cancelled or path in calls.turns.waiting for path in calls.live):
            self._release()  # they may need the slot to clean up
            return
        # A rerun must first get as far as it was when the cancel came.
        before = node.interrupted or run.state.seq + 1
        nodes = run.state.nodes
        if not (calls.refused or out_of_patience) and any(
            p in nodes and nodes[p].added < before for p in calls.turns.unasked
        ):
            if calls.turns.waiting and self._patience is None:
                self._patience = run.host.loop.call_later(_CANCEL_PATIENCE, self._interrupt, True)
            return
        self.told = True
        if not node.interrupted:
            run.write(r.Interrupted(node.path))
            run.flush()
        self.task.cancel()
        for waiter in calls.turns.waiting.values():
            waiter.future.cancel()

    def is_idle(self) -> bool:
        if self._queueing:
            return (awaited := awaited_by(self.task)) is not None and not awaited.done()
        if self._napping:
            return self.node.path in self.run.timers.naps
        owed_a_cancel = self.node.cancelled and not self.told and self._patience is not None
        return self.calls is not None and not owed_a_cancel and self.calls.is_idle()

    def stop(self) -> None:
        if self._patience is not None:
            self._patience.cancel()
        if self.task is not None:
            self.run.host.track(self.task).cancel()
        if self.calls is not None:
            self.calls.stop()

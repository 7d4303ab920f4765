"""Child runs.

A child is created only once its parent's record of it is durable, and creating it twice is harmless.
The store mails the parent whenever the child ends. The mail is only a nudge: the parent reads the
outcome from the child's history, as it also does on every rerun.
"""

from __future__ import annotations

import asyncio
import functools
from typing import TYPE_CHECKING, Any

import msgspec

from asyncflow.client.cancelling import cancel_child
from asyncflow.client.committer import back_off
from asyncflow.client.connection import fresh_id
from asyncflow.client.mending import mend
from asyncflow.client.run import result_of
from asyncflow.core import records as r
from asyncflow.core.names import INPUT, show, storable
from asyncflow.core.state import CHILD, FAILED, OPEN, Node
from asyncflow.errors import EncodingError, RunConflict, RunFinished, StoreError, UsageError
from asyncflow.machine.context import Call
from asyncflow.machine.machine import Machine
from asyncflow.machine.plan import Plan
from asyncflow.runtime.calls import Calls
from asyncflow.stores.protocol import UNLISTED
from asyncflow.waiting import resolve

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident


def child(calls: Calls, machine: Machine[Any, Any] | str, input: object, id: str | None, key: str | None) -> Call:
    name, data, plan = calls.run.host.catalogue.prepare(machine, input)
    path = calls.reserve(f"child:{name}", key)
    return calls.promise(path, _child(calls, r.Spawned(path, name, (data,), id), plan, key is None))


async def _child(calls: Calls, spawned: r.Spawned, plan: Plan | None, compare: bool) -> Any:
    node, outcome = await spawn(calls, spawned, plan, compare)
    if node.status == FAILED:
        raise calls.failure(node.path, msgspec.structs.replace(outcome.failure, data=None), ())
    try:
        return result_of(outcome, plan, calls.run.host.codec)
    except EncodingError as error:
        raise calls.run.stale(node.path, error) from None


async def spawn(calls: Calls, spawned: r.Spawned, plan: Plan | None, compare: bool) -> tuple[Node, Any]:
    """The call's node, and the record that ended it."""
    run, codec = calls.run, calls.run.host.codec
    node = await calls.enter(spawned, CHILD)
    path = spawned.path
    if node is None:
        run.write(spawned)
        node = run.state.nodes[path]
    elif compare or (node.status == OPEN and node.repaired):
        stored = node.args or (await run.recall(node.added, r.Spawned)).args
        same = codec.form(plan.types[INPUT]).same if plan else codec.same
        if not same(stored[0], spawned.args[0]):
            if node.status == OPEN and node.repaired:
                run.write(r.Amended(path, spawned.args))
            elif not (node.amended or calls.scope.is_corrected()):
                raise run.mismatch(path, "its input is not the one that was recorded")
    calls.resume(node, ChildRun(run, node, calls).start)
    return node, await calls.outcome(node, calls.expect(node, functools.partial(run.outcome_of, node)))


class ChildRun:
    """The parent's side of one child."""

    _nudge: asyncio.Future[None] | None = None
    _resting = _watching = False
    completion: r.Closed | None = None
    """Given by the host if the child has completed here, which spares reading it back."""

    def __init__(self, run: Resident, node: Node, calls: Calls | None) -> None:
        self._run, self._node, self._calls = run, node, calls
        self._host = run.host

    def start(self) -> None:
        self._id = self._run.state.child_id(self._node)
        self._run.live[self._node.path] = self
        self._run.children.setdefault(self._id, []).append(self)
        self._task = self._run.spawn(self._follow)

    def on_cancel(self) -> None:
        self.nudge()

    def nudge(self) -> None:
        if self._nudge is not None:
            self._resting = False
            resolve(self._nudge)

    def is_idle(self) -> bool:
        return self._resting

    def stop(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        run, node, tries = self._run, self._node, 0
        await run.durable()
        while True:
            self._nudge = self._host.loop.create_future()
            try:
                record = await self._look()
            except StoreError as error:
                await back_off(error, tries := tries + 1)
                continue
            if record is not None:
                break
            self._resting = not self._nudge.done()
            run.check_idle_soon()
            await self._nudge
        del run.live[node.path]
        run.children[self._id].remove(self)
        if not run.children[self._id]:
            del run.children[self._id]
        run.write(record)
        if self._calls is not None:
            self._calls.ended(node, record)
        run.flush()
        run.react()

    async def _look(self) -> r.Record | None:
        """The record that ends the call, or None if the child goes on."""
        host, node, id = self._host, self._node, self._id
        cancelled = node.cancelled
        plan = host.catalogue.by_name.get(node.task)
        if not self._watching:
            if cancelled and not await host.store.get([id]):
                return r.Stopped(node.path)
            assert node.args is not None
            started = r.Started(node.task, node.args[0], plan is not None, fresh_id(), None, self._run.id)
            try:
                created = await host.start(id, started, plan)
                if not created and node.child_id:
                    # An application may have committed it only just after that try to register as its watcher.
                    created = await host.start(id, started, plan)
            except RunConflict as conflict:
                return r.Stopped(node.path) if cancelled else self._failed("RunConflict", str(conflict))
            self._watching = True
            if created and not cancelled:
                return None
        if cancelled:
            await self._run.durable()  # or after a crash the call would find its child cancelled, and not know why
            await cancel_child(host, self._run.id, id, node)
            if self._run.state.forced:
                return r.Stopped(node.path)
        closed = self.completion or await host.ending(await host.row(id))
        if closed is None:
            return None
        if closed.status == "completed" and node.parent:
            # Even if a cancel came too late, or a retry of the caller would do the child's work again.
            return r.Returned(node.path, closed.outputs, closed.single, closed.growth)
        if node.cancelled:
            return self._stopped(closed) if cancelled else None
        if closed.failure is None and node.resumed and closed.by == self._run.id:
            return await self._mend(r.Resumed(closed.by), closed)
        if closed.failure is None:
            return self._failed("RunCancelled", f"the child run {id!r} was cancelled")
        if node.repaired and node.failure is not None and node.failure.repairs == closed.repairs:
            return await self._mend(r.Retried(force=node.forced), closed)
        return r.Failed(node.path, msgspec.structs.replace(closed.failure, repairs=closed.repairs))

    def _stopped(self, closed: r.Closed) -> r.Stopped | None:
        node = self._node
        if not node.parent:
            return r.Stopped(node.path)
        if closed.status == "failed":
            return None  # it has yet to read the cancel, which must not still be on its way when the call goes on
        # One that has cleaned up begins afresh: as a new run, or under the id that it was given.
        resumable = closed.by == self._run.id and (not closed.undone or node.child_id is not None)
        return r.Stopped(node.path, resumable, closed.undone and UNLISTED in node.task)

    async def _mend(self, repair: r.Retried | r.Resumed, closed: r.Closed) -> r.Record | None:
        host, id = self._host, self._id
        try:
            await mend(host, id, repair, host.catalogue.by_name.get(self._node.task))
        except (UsageError, RunFinished) as refusal:
            if await host.ending(await host.row(id)) != closed:
                return await self._look()  # someone else has mended it meanwhile
            return self._failed("UsageError", str(refusal), closed.repairs)
        return None

    def _failed(self, type: str, message: str, repairs: int | None = None) -> r.Failed:
        return r.Failed(self._node.path, r.Failure(type, storable(message), "", show(self._node.path), repairs=repairs))

"""What a piece of user code sees as the run around it. Attempts and the sources of forks are scopes."""

from __future__ import annotations

import asyncio
import hashlib
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from asyncflow.clock import Duration
from asyncflow.core import records as r
from asyncflow.core.names import ADDED, root_of, show
from asyncflow.core.names import BRANCH as BRANCH_MARK
from asyncflow.core.state import BRANCH, JOIN, Node
from asyncflow.errors import UsageError
from asyncflow.machine.context import Call, History, Joined
from asyncflow.machine.event import Event
from asyncflow.machine.fork import Fork
from asyncflow.machine.machine import Machine
from asyncflow.machine.signature import Signature
from asyncflow.machine.task import Task
from asyncflow.runtime import children, waits
from asyncflow.runtime.calls import Calls
from asyncflow.runtime.growth import Pending
from asyncflow.runtime.queries import RunQueries
from asyncflow.runtime.timeouts import Timeout

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident


class Scope:
    """Most attempts make no calls and add nothing, so all that is made on first use."""

    signature: Signature
    ambient: BaseException | None = None
    """What was being handled when its code began, as happens where the whole loop runs in an `except` block."""

    def __init__(self, run: Resident, node: Node, parent: Scope | None) -> None:
        self.run, self.node, self.parent = run, node, parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.calls: Calls | None = None
        self.pending: Pending | None = None
        self.task: asyncio.Task[None] | None = None
        """The one task that may make calls without keys."""
        self.closed = False
        """Its code has ended, and whatever that left running can make no more calls."""
        self.settled = False
        self.told = False
        """It has been given its cancel."""

    def open_calls(self) -> Calls:
        if self.calls is None:
            self.calls = Calls(self)
        return self.calls

    def open_pending(self, function: str) -> Pending:
        if self.closed and not self.run.fenced:
            raise UsageError(f"{function}() was called after state {self.state!r} had ended")
        if self.pending is None:
            self.pending = Pending(self)
        return self.pending

    def lineage(self) -> list[Scope]:
        scopes = [self]
        while parent := scopes[-1].parent:
            scopes.append(parent)
        return scopes

    def is_in_branch(self) -> bool:
        """Whether a branch encloses it more nearly than a fork's source does, here or in the run that it works for."""
        nearest, origin = self.nearest_fork(), self.run.state.origin
        return nearest.node.kind == BRANCH if nearest else bool(origin and origin.in_branch)

    def nearest_fork(self) -> Scope | None:
        return next((scope for scope in self.lineage() if scope.node.kind in (BRANCH, JOIN)), None)

    def is_corrected(self) -> bool:
        return any(scope.node.amended for scope in self.lineage())

    def checks_calls(self) -> bool:
        """Whether a rerun must make the recorded calls before any new one."""
        return not (self.node.cancelled or self.is_corrected())

    # For the runtime.

    def pause(self) -> None:
        """A durable call is being awaited."""

    def resume(self, may_wait: bool) -> bool:
        """That await is over. False if `take_slots` must be awaited before going on."""
        return True

    async def take_slots(self) -> None:
        pass

    def on_cancel(self) -> None:
        """The node is marked cancelled, and something has changed."""

    # For user code.

    @property
    def run_id(self) -> str:
        origin = self.run.state.origin
        return origin.run_id if origin else self.run.id

    @property
    def state(self) -> str:
        path, origin = self.node.path, self.run.state.origin
        return origin.state + show(path.removeprefix(root_of(path))) if origin else show(path)

    @property
    def attempt(self) -> int:
        return self.node.failures + 1

    @property
    def idempotency_key(self) -> str:
        state = self.run.state
        parts: list[object] = [state.origin.key if state.origin else state.nonce]
        for scope in self.lineage():
            node = scope.node
            place: object = node.path[len(node.parent) :]
            # A branch may run before its item is stored, and a source may give another item after a crash.
            if node.kind == BRANCH and node.identity is not None:
                place = node.identity
            elif node.kind == BRANCH and BRANCH_MARK + ADDED not in str(place):
                place = place, node.args
            parts += place, node.round
        return hashlib.blake2b(r.encode(parts), digest_size=16).hexdigest()

    @property
    def cancelled(self) -> bool:
        return self.node.cancelled and (self.told or not self.run.fenced)

    @property
    def history(self) -> History:
        self._only_at_home("current().history")
        return RunQueries(self.run)

    def call(self, task: Task[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], key: str | None) -> Call:
        return self.run.call(self.calls or self.open_calls(), task, args, kwargs, key)

    def fork(self, fork: Fork[Any], key: str | None) -> Joined:
        return self.run.fork(self.open_calls(), fork, key)

    def sleep(self, until: Duration | datetime, key: str | None) -> Call:
        return waits.sleep(self.open_calls(), until, key)

    def now(self) -> Call:
        return waits.now(self.open_calls())

    def keyed(self, name: str) -> AbstractContextManager[None]:
        if asyncio._get_running_loop() is not self.run.host.loop:
            raise UsageError(f"state {self.state!r} used keyed() off the runtime's loop, where it can make no calls")
        return self.open_calls().keys.keyed(name, self.state)

    def wait(self, events: list[Event[Any]], timeout: Duration | datetime | None, fresh: bool, key: str | None) -> Call:
        self._only_at_home("wait()")
        if self.pending is not None:
            self.pending.check_wait(events)
        return waits.wait(self.open_calls(), events, timeout, fresh, key)

    def timeout(self, limit: Duration | datetime, key: str | None) -> AbstractAsyncContextManager[None]:
        return Timeout(self.open_calls(), limit, key)

    def child(self, machine: Machine[Any, Any] | str, input: object, id: str | None, key: str | None) -> Call:
        return children.child(self.open_calls(), machine, input, id, key)

    def patched(self, name: str) -> bool:
        if self.closed or self.run.fenced:
            raise asyncio.CancelledError
        if (binding := self.open_calls().binding) is not None:
            binding.asked(name)
        if name not in (self.node.patches or ()):
            self.run.write(r.Patched(self.node.path, name, not self.open_calls().is_replaying()))
        return (self.node.patches or {})[name]

    def progress(self, value: object) -> None:
        # What comes before a recorded call was reported the first time.
        if not (self.closed or (self.node.children and self.open_calls().is_replaying())):
            path = self.state if self.run.state.origin else self.node.path
            record = r.Reported(path, self.run.host.codec.loose(value))
            if asyncio._get_running_loop() is self.run.host.loop:
                self.run.report(record)
            else:
                self.run.host.loop.call_soon_threadsafe(self.run.report, record)

    def resource(self, kind: object) -> Any:
        resources = self.run.host.resources
        if kind not in resources:
            name = getattr(kind, "__qualname__", kind)
            raise UsageError(f"state {self.state!r} asks for the resource {name}; pass it in Runtime(resources=...)")
        return resources[kind]

    def _only_at_home(self, what: str) -> None:
        if self.run.state.origin:
            raise UsageError(f"state {self.state!r} runs on another task list than its run, so it cannot use {what}")

    def add_branch(self, task: Task[..., Any], args: tuple[Any, ...]) -> None:
        self.open_pending("add_branch").add_branch(task, args)

    def add_state(
        self, name: str, task: Task[..., Any], args: tuple[Any, ...], needs: tuple[str, ...], output: str
    ) -> None:
        self.open_pending("add_state").add_state(name, task, args, needs, output)

    def emit(self, event: Event[Any], value: object) -> None:
        self.open_pending("emit").emit(event, value)

    def identity_of(self, item: object) -> bytes | None:
        """For a join: what tells its items apart, if anything does."""
        return None

"""The durable calls of one attempt: their keys, their outcomes, and what becomes of those left over.

- A call is identified by its key. If the history has it, the rerun gets what was recorded.
- A new call does not begin ahead of a recorded one (`binding`).
- Cancelling an await abandons the call: it is cancelled, and no rerun hears of it.
- The attempt does not settle until every call beneath it has.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from asyncflow.core import records as r
from asyncflow.core.names import CALL, show
from asyncflow.core.state import BRANCH, DONE, FAILED, OPEN, STOPPED, WAIT, Node
from asyncflow.errors import EncodingError, UsageError
from asyncflow.machine.signature import Signature
from asyncflow.runtime import failures
from asyncflow.runtime.binding import Binding
from asyncflow.runtime.idleness import Durable, handled_by, is_blocked
from asyncflow.runtime.keys import Keys
from asyncflow.runtime.matching import Fits, Matching
from asyncflow.runtime.turns import Load, Turns, Waiter
from asyncflow.waiting import resolve

if TYPE_CHECKING:
    from asyncflow.runtime.scope import Scope

C = TypeVar("C", bound=Coroutine[Any, Any, Any] | None)

MAX_DEPTH = 1000
_HOLD_SECONDS = 3.0
"""How long a helper task's new call waits for the state, if that is busy with other things, to catch up."""
_KINDS = ("state", "call", "branch", "fork", "wait", "child run")


class Calls:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.run = scope, scope.run
        self.turns = Turns(scope)
        self.keys = Keys(scope.node.path)
        self.handlers = failures.Handlers(scope.ambient)
        self.refused = False
        """A call has been held back because the state is owed a cancel."""
        self.live: dict[str, Callable[[], None] | None] = {}
        """Calls that are executing, or whose outcomes are not durable yet; a streamed fork has its listener."""
        self.cursors: dict[str, Callable[[], tuple[int, bool]]] = {}
        """How far each loop over a fork has got."""
        self.in_time: list[str] = []
        """Timeouts whose blocks made calls and ended well. A retry replays those, and must not time them anew."""
        self.leaving: set[object] = set()
        """Streamed forks whose loops have been left, and that are yet to be abandoned."""
        self.on_new_call: list[Callable[[], None]] = []
        """Timeouts that are being replayed, and must run again if their blocks go further."""
        self.binding: Binding | None = None
        self._matching = Matching(self.run, scope.node) if scope.node.renewed else None
        self._held = 0
        if scope.node.children:
            recorded = [node for node in self.run.state.children(scope.node) if node.kind != BRANCH and not node.aside]
            self.binding = Binding(scope.node, recorded, self.keys, self.run.plan.is_harmless)
        self._unstarted: dict[str, Coroutine[Any, Any, Any] | None] = {}
        self._watchers: dict[asyncio.Future[None], str | None] = {}
        self._postponed: list[str] = []

    @property
    def made(self) -> int:
        return self.keys.count

    def reserve(self, label: str, key: str | None) -> str:
        """The path of a call that is being made."""
        scope, loop = self.scope, self.run.host.loop
        if asyncio._get_running_loop() is not loop:
            raise UsageError(
                f"state {scope.state!r} called {label!r} off the runtime's loop; only an async task "
                f"on that loop can make durable calls"
            )
        if scope.depth >= MAX_DEPTH:
            raise UsageError(f"calls are nested more than {MAX_DEPTH} deep at {label!r}; loop with again() instead")
        own = asyncio.current_task(loop) is scope.task
        try:
            path = self.keys.take(label, key, own or scope.closed or self.run.fenced)
        except UsageError as error:
            raise UsageError(f"state {scope.state!r} {error}") from None
        handled = sys.exception()
        if handled is not None or not own or self.handlers.unwinding:
            self.handlers.note(path, handled, None if own else handled_by(scope.task))
        return path

    def promise(self, path: str, call: C) -> C:
        """Note a call that must be awaited."""
        self._unstarted[path] = call
        return call

    def is_replaying(self) -> bool:
        return self.binding is not None and not all(map(self.binding.was_made, self.turns.unasked))

    async def enter(self, fresh: r.Opening, kind: int, fits: Fits | None = None) -> Node | None:
        """The node of a call that is being awaited, if the history has one. If not, `fresh` is ready to be written."""
        scope, run, key = self.scope, self.run, fresh.path
        self._unstarted.pop(key, None)
        if scope.closed or run.fenced:
            raise asyncio.CancelledError
        if self._matching is not None:
            fresh.path = await self._matching.path_of(fresh, self.keys.taken[key][1], fits)
        node = run.state.nodes.get(fresh.path)
        if node is None and self.binding is not None:
            if kind != WAIT and not getattr(fresh, "harmless", False) and self._skipped(key):
                await self._hold(key)
            for callback in list(self.on_new_call):
                callback()
        if scope.node.cancelled:
            if not scope.told and (node is None or 0 < scope.node.interrupted < node.added):
                await self._refuse(key)
            if node is None:
                await run.durable()  # or a crash could forget that clean-up had begun
        if scope.closed or run.fenced:
            raise asyncio.CancelledError
        if node is not None and node.kind != kind:
            raise run.mismatch(node.path, f"it was a {_KINDS[node.kind]} and is now a {_KINDS[kind]}")
        return node

    def _skipped(self, key: str) -> str | None:
        position, label, group = self.keys.taken[key]
        if label is None or self.binding is None or not self.scope.checks_calls():
            return None
        return self.binding.skipped(group, position)

    async def _hold(self, key: str) -> None:
        """A new call is ahead of a recorded one. Unless the state goes on to make that, or cancels this, block."""
        loop = self.run.host.loop
        deadline = loop.time() + _HOLD_SECONDS

        def judge() -> None:
            if waiter.future.done():
                return
            if (skipped := self._skipped(key)) is None:
                waiter.future.set_result(None)
            elif loop.time() > deadline or self._is_stuck():
                recorded = skipped.rpartition(CALL)[2]
                self.run.mismatch(key, f"this call is new, and would begin ahead of the recorded call {recorded!r}")
            else:
                loop.call_later(0.02, self.turns.defer, judge)

        waiter = self._stand_by(key)
        self.turns.defer(judge)
        self._held += 1
        try:
            await waiter.future
        except asyncio.CancelledError:
            self.keys.give_back(key)
            raise
        finally:
            self._held -= 1
            self.forget(waiter)

    async def _refuse(self, key: str) -> None:
        """The cancel lands at this await, and the clean-up gets the key as it did the first time."""
        self.keys.give_back(key)
        self.refused = True
        self.scope.on_cancel()
        waiter = self._stand_by(key)
        try:
            await waiter.future
        finally:
            self.forget(waiter)

    def _stand_by(self, key: str) -> Waiter:
        """A waiter that no outcome will ever be offered to."""
        loop = self.run.host.loop
        path = key + CALL  # no node's path ends so
        waiter = self.turns.waiting[path] = Waiter(path, 0, loop.create_future(), asyncio.current_task(), None, True)
        return waiter

    def forget(self, waiter: Waiter) -> None:
        waiter.future.cancel()
        if self.turns.waiting.get(waiter.path) is waiter:
            del self.turns.waiting[waiter.path]

    def launch(self, node: Node, start: Callable[[], None]) -> None:
        if node.status == OPEN and node.path not in self.live and not self.run.fenced:
            self.live[node.path] = None
            start()

    def resume(self, node: Node, start: Callable[[], None]) -> None:
        """Launch a call that an earlier attempt left unfinished."""
        if node.cancelled or self.turns.is_alone():
            self.launch(node, start)
        else:
            self._postponed.append(node.path)
            self.turns.defer(functools.partial(contextvars.copy_context().run, self.launch, node, start))

    def expect(self, node: Node, load: Load | None = None) -> Waiter:
        waiter = self.turns.expect(node.path, node.added, load)
        if node.abandoned:
            waiter.offered = True  # and so never will be
        elif node.status in (DONE, FAILED):
            self.turns.offer(waiter, node.settled, None)
        if self.scope.node.cancelled:
            self.scope.on_cancel()
        return waiter

    async def outcome(self, node: Node, waiter: Waiter) -> Any:
        """Wait, with the state's slot given up and its timeout stopped."""
        scope = self.scope
        scope.pause()
        paused = True
        try:
            outcome = await waiter.future
            paused = False
            if not scope.resume(True) and not await self.turns.queue_for_slots():
                scope.pause()
                scope.resume(False)
            return outcome
        except asyncio.CancelledError:
            self.forget(waiter)
            self.abandon(node)
            try:
                if not self.run.fenced:
                    await self._see_out(node)
            finally:
                if paused:
                    scope.resume(False)
            raise

    async def _see_out(self, node: Node) -> None:
        """Wait for a cancelled call to end. That may race other outcomes, so it too comes in recorded order."""
        if node.abandoned and node.kind != WAIT and self.turns.waiting and not self.scope.closed:
            waiter = self.turns.expect(node.path, node.added)
            waiter.leaving = True
            if node.path not in self.live:
                self.turns.offer(waiter, node.settled or self.run.stored, None)
            self.run.check_idle_soon()
            try:
                await waiter.future
            finally:
                self.forget(waiter)
        await self._until_ended(node.path)

    def abandon(self, node: Node) -> None:
        run = self.run
        if run.is_doomed() or run.state.nodes.get(node.path) is not node or self.scope.settled:
            return
        if not node.abandoned and not (node.cancelled and node.status in (OPEN, STOPPED)):
            cursor = self.cursors.pop(node.path, None)
            run.write(r.Abandoned(node.path, *cursor()) if cursor else r.Abandoned(node.path))
            run.flush()
            run.react()
        self._finish_cancelled(node)

    def _finish_cancelled(self, node: Node) -> None:
        if node.cancelled:
            self.launch(node, functools.partial(self.run.revive, node, self.scope))

    def ended(self, node: Node, outcome: object) -> None:
        """A call has written its last record."""
        self.run.after(functools.partial(self._tell, node, outcome))

    def _tell(self, node: Node, outcome: object) -> None:
        listener = self.live.pop(node.path, None)
        waiter = self.turns.waiting.get(node.path)
        if waiter and (waiter.leaving or not (listener or node.abandoned or node.status == STOPPED)):
            self.turns.offer(waiter, node.settled or self.run.stored, outcome)
        elif listener is not None:
            listener()
        for watcher, path in self._watchers.items() if self._watchers else ():
            if path == node.path or not self.live:
                resolve(watcher)
        if self.scope.node.cancelled:
            self.scope.on_cancel()

    async def _until_ended(self, path: str | None) -> None:
        while self.live if path is None else path in self.live:
            watcher = self.run.host.loop.create_future()
            self._watchers[watcher] = path
            self.run.check_idle_soon()
            try:
                await watcher
            finally:
                del self._watchers[watcher]

    def check(
        self,
        node: Node,
        stored: r.Called | Node,
        fresh: tuple[r.Args, tuple[str, ...]],
        signature: Signature,
        start: int = 0,
    ) -> None:
        """Compare a rerun's arguments with the recorded ones, or take them as a repair's corrections."""
        differs = signature.difference((stored.args or (), stored.keywords), fresh, start)
        if differs is None:
            return
        corrected = self.scope.is_corrected()
        if node.status == OPEN and (node.repaired or corrected) and node.path not in self.live:
            self.run.write(r.Amended(node.path, *fresh))
        elif not (corrected or node.amended):
            raise self.run.mismatch(node.path, f"its argument {differs!r} is not the one that was recorded")

    def value(self, node: Node, signature: Signature, outcome: r.Done | r.Failed) -> Any:
        """A call's result, or its failure raised."""
        if isinstance(outcome, r.Failed):
            raise self.failure(node.path, outcome.failure, signature.task.raises)
        try:
            return signature.result.decode(outcome.value)
        except EncodingError as error:
            raise self.run.stale(outcome.path, error) from None

    def failure(
        self, path: str, failure: r.Failure, raises: tuple[type[Exception], ...], streamed: bool = False
    ) -> BaseException:
        try:
            error = failures.revive(failure, raises, self.run.host.codec)
        except EncodingError as misfit:
            return self.run.stale(path, misfit)
        return failures.mark(error, failures.Origin(path, self.scope.node.path, self.made, failure, streamed=streamed))

    def is_working(self, task: asyncio.Task[Any] | None) -> bool:
        """Whether a task of the state's is busy with something other than its calls."""
        return self.turns.quiet and task is not None and not is_blocked(task, self._awaited(self.turns.waiting), False)

    def _awaited(self, paths: Iterable[str]) -> Durable:
        waiters = [self.turns.waiting[path] for path in paths]
        return {waiter.future: waiter.task for waiter in waiters} | dict.fromkeys(self._watchers)

    def _will_end(self, waiter: Waiter) -> bool:
        """An abandoned call waits for whatever cancelled it the first time, which may be a timer of the loop's."""
        node = self.run.state.nodes.get(waiter.path)
        return node is not None and (waiter.leaving or not node.abandoned)

    def _is_stuck(self) -> bool:
        paths = [path for path, each in self.turns.waiting.items() if path.endswith(CALL) or self._will_end(each)]
        return self.scope.task is None or is_blocked(self.scope.task, self._awaited(paths), False)

    def is_idle(self) -> bool:
        if not self.turns.quiet or self.leaving or self._held or self.scope.task is None:
            return False
        paths = [path for path, waiter in self.turns.waiting.items() if self._will_end(waiter)]
        return is_blocked(self.scope.task, self._awaited(paths), True)

    def stop(self) -> None:
        self.turns.stop()
        for watcher in self._watchers:
            watcher.cancel()

    async def drain(self, for_good: bool = False) -> str | None:
        """Cancel what is left and wait for it to end. Gives a call that was never awaited, if there is one.

        `for_good` counts the unfinished calls of earlier attempts, which this one did not reach, as left too.
        Those that were set aside and have found no match always are.
        """
        run, forgotten = self.run, None
        if self._unstarted:
            try:
                await asyncio.sleep(0)  # one that was handed to a task has yet to take its first step
            finally:
                for path, call in self._unstarted.items():
                    if call is not None and inspect.getcoroutinestate(call) != inspect.CORO_CREATED:
                        continue
                    if call is not None:
                        call.close()
                    # One that is recorded was awaited by a fork's source, which this rerun had no need to read.
                    if path not in run.state.nodes:
                        forgotten = show(path)
        nodes = run.state.nodes
        leftovers = [*self.turns.waiting, *self.live]
        if self._postponed or for_good:
            dormant = [*self._postponed, *self.turns.unasked] if for_good else self._postponed
            leftovers += [path for path in dormant if path in nodes and nodes[path].status == OPEN]
        if self._matching is not None:
            leftovers += [
                node.path for node in run.state.children(self.scope.node) if node.aside and node.status == OPEN
            ]
        self.turns.stop()
        for path in leftovers:
            if path in nodes:
                self.abandon(nodes[path])
        for path in self.turns.unasked:
            if path in nodes:
                self._finish_cancelled(nodes[path])
        if self.live and not run.fenced:
            await self._until_ended(None)
        return forgotten

"""A fork in progress: it starts branches as there is room, and closes the barrier after the last.

- Only a window of branches is in memory: its `limit`, or what `Shares` gives it.
- A branch frees its place when it returns, unless the store has fallen behind.
- One that a branch added starts only once that is durable.
- The join settles only when no branch is executing and its source has been closed.
"""

from __future__ import annotations

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from asyncflow.core import records as r
from asyncflow.core.names import ADDED, show
from asyncflow.core.names import BRANCH as BRANCH_MARK
from asyncflow.core.state import BRANCH, OPEN, Node
from asyncflow.machine.fork import Fork
from asyncflow.runtime.attempt import Attempt
from asyncflow.runtime.calls import Calls
from asyncflow.runtime.scope import Scope
from asyncflow.runtime.source import Source

_MOST_UNCOMMITTED = 2000
_UNCOMMITTED_WINDOWS = 16
_LEAST_UNCOMMITTED = 256
_UNCOMMITTED_SECONDS = 0.25
"""A crash repeats the branches whose outcomes await their commit. No more begin while they are too many or too old."""


class Consumer(Protocol):
    def took(self, seq: int, outcome: r.Done | r.Failed) -> None:
        """A branch's outcome has joined the results."""

    def backlog(self) -> int:
        """How many results wait to be consumed."""

    @property
    def failed_to_read(self) -> Callable[[BaseException], None]: ...


class Join(Scope):
    def __init__(
        self,
        calls: Calls,
        node: Node,
        fork: Fork[Any] | None,
        consumer: Consumer | None,
        rest: Iterator[Any] | None = None,
    ) -> None:
        """With no `fork`, it only sees a cancelled join's branches to their end.

        `rest` is its source, if that has been read again already as far as the record goes.
        """
        super().__init__(calls.run, node, calls.scope)
        assert node.barrier is not None
        self.barrier = node.barrier
        self._caller, self._fork, self._consumer = calls, fork, consumer
        self.rest = rest
        self._prefix = node.path + BRANCH_MARK
        self._recorded: deque[Node] = deque()
        self._durable_growth = self.running = 0
        self._limit = fork and fork.limit
        self._shares = self.run.shares[self.depth]
        self._source: Source | None = None
        self._stepping = self._stalled = False
        self._ended = self._committed = 0
        self._uncommitted: deque[tuple[int, int, float]] = deque()
        """At each step that followed the end of branches: the last record, `_ended` and the time."""
        wanted = _UNCOMMITTED_WINDOWS * (self._limit or _MOST_UNCOMMITTED)
        self._most_uncommitted = min(max(wanted, _LEAST_UNCOMMITTED), _MOST_UNCOMMITTED)

    def start(self) -> None:
        run, node = self.run, self.node
        signature = run.plan.find(node.task)
        assert signature is not None
        self.signature = signature
        self._context = contextvars.copy_context()
        run.live[node.path] = self
        self._shares.enter()
        recorded = [child for child in run.state.children(node) if child.kind == BRANCH and child.status == OPEN]
        if not self.barrier.exhausted:
            self._source = Source(self)
            if not node.cancelled:
                recorded = self._source.withhold(recorded)
            self.task = run.spawn(self._source.read, None if node.cancelled else self._fork)
        self._recorded += recorded
        self._note_growth()
        self.step_soon()

    def identity_of(self, item: object) -> bytes | None:
        identity = self._fork.identity if self._fork else None
        return None if identity is None else self.run.host.codec.loose(identity(item))

    def checks_calls(self) -> bool:
        return super().checks_calls() and not (self._fork and self._fork.identity)

    def release(self, branch: Node) -> None:
        """Let a recorded branch that its source withheld begin."""
        self._recorded.append(branch)
        self.step_soon()

    @property
    def is_halted(self) -> bool:
        return self.node.cancelled or self.barrier.halted or bool(self._source and self._source.error)

    def room(self) -> int:
        run = self.run
        if run.host.draining:
            run.held_back = True
            return 0
        if self._stalled or self.is_halted:
            return 0
        width = self._limit or self._shares.width(self)
        if self._consumer is not None and self._consumer.backlog() > width:
            return 0
        return width - self.running - (len(self._source.items) if self._source else 0)

    def step_soon(self) -> None:
        if not self._stepping:
            self._stepping = True
            if self._limit or not self._shares.puts_off(self):
                self.schedule_step()

    def schedule_step(self) -> None:
        self.run.host.loop.call_soon(self.run.guard, self._step, context=self._context)

    def _step(self) -> None:
        self._stepping = False
        if self.settled or self.run.fenced:
            return
        source, halted = self._source, self.is_halted
        if self._ended > self._committed:
            self._mind_the_store()
        self.pull()
        self._resume_recorded(halted)
        if not halted and (admitted := min(self._durable_growth - self.barrier.admitted, self.room())) > 0:
            self._admit(admitted)
        if source is not None:
            source.stop() if halted else source.go_on()
        if not self.running and not self._recorded and (source is None or source.finished):
            self._close()
        self.run.check_idle_soon()

    def _mind_the_store(self) -> None:
        run, marks, now = self.run, self._uncommitted, self.run.host.loop.time()
        if not marks or marks[-1][1] < self._ended:
            marks.append((run.state.seq, self._ended, now))
        while marks and marks[0][0] <= run.stored:
            self._committed = marks.popleft()[1]
        was_stalled = self._stalled
        self._stalled = bool(marks) and (
            self._ended - self._committed >= self._most_uncommitted or now - marks[0][2] > _UNCOMMITTED_SECONDS
        )
        if self._stalled and not was_stalled:
            run.after(self._caught_up)

    def _caught_up(self) -> None:
        self._stalled = False
        self.step_soon()

    def _resume_recorded(self, halted: bool) -> None:
        while self._recorded and (halted or self.room() > 0):
            branch = self._recorded.popleft()
            # After a failure, only branches that had begun go on to their end.
            if branch.cancelled or not halted or (branch.children and not self.barrier.reached):
                self._launch(branch, branch.path.startswith(ADDED, len(self._prefix)))

    def pull(self) -> None:
        """Record what the source has read, and begin its branches."""
        source = self._source
        if source is None or not (source.items or source.ended_unrecorded):
            return
        if self.node.cancelled or self.barrier.halted or self.run.fenced:
            return
        first, nodes, prefix = self.barrier.pulled, self.run.state.nodes, self._prefix
        self.run.write(source.take())
        for number in range(first, self.barrier.pulled):
            self._launch(nodes[f"{prefix}{number}"], False)

    def _admit(self, count: int) -> None:
        first = self.barrier.admitted
        self.run.write(r.Pulled(self.node.path, [], False, count))
        for number in range(first, self.barrier.admitted):
            self._launch(self.run.state.nodes[f"{self._prefix}{ADDED}{number}"], True)

    def _launch(self, branch: Node, added: bool) -> None:
        signature = self.signature if branch.task == self.node.task else self.run.plan.find(branch.task)
        if signature is None:
            self.run.block(self.run.plan.lacks(branch.task))
        if signature is None or self.run.fenced:
            return
        attempt = Attempt(self.run, branch, self, signature, self._branch_ended)
        if signature is not self.signature:
            attempt.tag = signature.name
        if self.node.args and not added:
            attempt.shared = self.node.args
        self.running += 1
        attempt.start()

    def _branch_ended(self, branch: Node, record: r.Record | None) -> None:
        run, barrier = self.run, self.barrier
        self.running -= 1
        if record is not None:
            run.flush()
            self._ended += 1
            if self._consumer is not None and (branch.path not in run.state.nodes or barrier.is_newest(branch.settled)):
                self._consumer.took(branch.settled, record)  # type: ignore[arg-type]
        if barrier.grown > self._durable_growth:
            self._note_growth()
        if barrier.quorum is not None:
            run.react()
        self.step_soon()

    def _note_growth(self) -> None:
        self.run.after(functools.partial(self._growth_is_durable, self.barrier.grown))

    def _growth_is_durable(self, grown: int) -> None:
        if grown > self._durable_growth:
            self._durable_growth = grown
            self.step_soon()

    def _close(self) -> None:
        node, barrier, run = self.node, self.barrier, self.run
        error = self._source and self._source.error
        record: r.Record | None = None
        if node.cancelled:
            record = r.Stopped(node.path)
        elif barrier.reached or (
            barrier.drained and not barrier.failed and (barrier.tolerant or barrier.quorum is None)
        ):
            record = r.Done(node.path, b"null")
        elif barrier.halted or barrier.drained:
            record = self._failure()
        elif not error:
            return
        self.settled = True
        del run.live[node.path]
        self._shares.leave(self)
        if record is not None:
            run.write(record)
        elif error and self._consumer is not None:
            # The source's error is its reader's own. The join stays open for the next attempt.
            self._consumer.failed_to_read(error)
        self._caller.ended(node, record)

    def _failure(self) -> r.Failed:
        node, barrier, state = self.node, self.barrier, self.run.state
        reopen = tuple(child.path for child in state.children(node) if child.abandoned)
        if barrier.failed:
            first = state.nodes[barrier.failed[0]]
            assert first.failure is not None
            return r.Failed(node.path, first.failure, reopen, task=first.task if first.task != node.task else "")
        message = f"the fork needs {barrier.quorum} successes, but had only {barrier.successes} branches"
        return r.Failed(node.path, r.Failure("QuorumNotReached", message, "", show(node.path)), reopen)

    def on_cancel(self) -> None:
        self.step_soon()

    def is_idle(self) -> bool:
        source = self._source
        if self._stepping or self._stalled:
            return False
        return source is None or source.finished or source.is_resting or bool(self.calls and self.calls.is_idle())

    def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()
        if self.calls is not None:
            self.calls.stop()

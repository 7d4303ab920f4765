"""One run, executed as far as its record goes and no further. What it records is never stored."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from asyncflow.core import records as r
from asyncflow.core.names import CALL
from asyncflow.core.state import OPEN, PENDING, STATE, Node
from asyncflow.runtime.attempt import arguments
from asyncflow.runtime.attempt.attempt import Attempt
from asyncflow.runtime.rehearsal.operations import Rehearsed
from asyncflow.runtime.run import reasons
from asyncflow.runtime.run.run import OwnedRun, Then
from asyncflow.runtime.shared.services import Services
from asyncflow.runtime.worker.queues import Queue
from asyncflow.runtime.worker.resident import Resident
from asyncflow.stores.protocol import Row


class _Nobody:
    """A holder that takes no notice."""

    def _ignore(self, run: OwnedRun, *args: Any, **kwargs: Any) -> None:
        pass

    recheck = on_rest = on_wake = on_timer = on_leave = on_gone = _ignore


class Rehearsal(Resident):
    operations = Rehearsed()
    is_rehearsal = True
    reason: str | None = None
    """Why it would block."""

    def __init__(self, services: Services, queue: Queue, row: Row) -> None:
        super().__init__(services, _Nobody(), queue, row.id, row.epoch, row.seq, services.lease.term, False)
        self.trusted_until, self._head = 0.0, row.seq
        self._made: list[r.Record] = []
        self._rerun: set[str] = set()
        self._held: set[str] = set()

    def record(self, record: r.Record, node: Node | None = None, then: Then | None = None) -> None:
        self._made.append(record)
        super().record(record, node, then)

    async def recall(self, seq: int, kind: Any = None) -> Any:
        return self._made[seq - self._head - 1] if seq > self._head else await super().recall(seq)

    async def permit(self, node: Node, check_arguments: Callable[[], object]) -> None:
        """Only a body that has recorded calls is rerun, and only once."""
        if node.children and node.path not in self._rerun:
            self._rerun.add(node.path)
            return
        self._held.add(node.path)
        with contextlib.suppress(arguments.Refused):  # which would fail the state, and not block the run
            check_arguments()
        await asyncio.Event().wait()

    async def pause(self, node: Node) -> None:
        pass

    def expire(self, now: float) -> None:
        pass

    def checkpoint_for(self, sealed: int, size: int) -> None:
        pass

    def reject(self, rejected: r.Rejected, signal: r.Record) -> None:
        self.record(rejected)

    def _close(self, closed: r.Closed) -> None:
        self.leave(closed.status)

    def block(self, reason: str) -> asyncio.CancelledError:
        if not self.has_left:
            self.reason = reason
        self.leave("blocked")
        return asyncio.CancelledError()

    def _is_through(self, member: object) -> bool:
        if not isinstance(member, Attempt):
            return False
        return member.node.path in self._held or (member.calls is not None and member.calls.is_through())

    def is_at_rest(self) -> bool:
        members = self.scheduler.members.values()
        return self.is_settled() and all(self._is_through(each) or each.is_idle() for each in members)

    def progress_made(self) -> tuple[int, int]:
        """It changes for as long as the rehearsal is getting anywhere."""
        return self.reader.bytes_read, sum([each.calls.keys.count for each in self.attempts() if each.calls])

    def look_ahead(self) -> None:
        """Block for what the run has yet to come to, as far as that can be told."""
        for attempt in self.attempts():
            if attempt.calls is not None and (skipped := attempt.calls.would_block()):
                how = f"it no longer makes the recorded call {skipped.rpartition(CALL)[2]!r}, so can make no new one"
                self.block(reasons.mismatch(attempt.node.path, how))
        for node in [] if self.state.cancelled else self.state.nodes.values():
            for added in [*(node.held or ()), *(node.barrier.queue.values() if node.barrier else ())]:
                if self.plan.find(added.task) is None:
                    self.block(self.plan.lacks(added.task))
            signature = self.plan.find(node.task) if node.kind == STATE and node.status in (OPEN, PENDING) else None
            if signature is not None:
                with contextlib.suppress(arguments.Refused, asyncio.CancelledError):
                    arguments.of(self, node, signature, ())

"""A run's state in memory, and the records of it that the store does not have yet.

- `write` folds a record at once, so the state runs ahead of the disk. Whatever depends on a record
  waits for it in `after` or `durable`.
- `write` alone does not cause a commit. A call's opening record rides with its outcome, or with the
  host's next tick.
- Once fenced, a journal takes no more records. What it took before is still committed.
"""

from __future__ import annotations

import abc
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING

from asyncflow.core.fold import apply
from asyncflow.core.records import Record, encode, pack
from asyncflow.core.state import RunState
from asyncflow.runtime.checkpoints import Checkpoints
from asyncflow.stores.protocol import Append, Batch, Status
from asyncflow.waiting import resolve

if TYPE_CHECKING:
    from asyncflow.runtime.host import Host

_BATCH_BYTES = 256 << 10
_BATCH_RECORDS = 1000
_COPY_BYTES = 4096


class Journal(abc.ABC):
    def __init__(self, host: Host, id: str, epoch: int, seq: int) -> None:
        self.host, self.id, self.epoch = host, id, epoch
        self.committer = host.committer
        self.state = RunState()
        self.stored = seq
        """The last record that is durable."""
        self.fenced = self.idle = self.release = False
        self.local = False
        self.status: Status = "running"
        self.reason: str | None = None
        self.due: float | None = None
        self.checkpoints = Checkpoints()
        self._pending: list[bytes] = []
        self._acks: deque[tuple[int, Callable[[], None]]] = deque()
        self._read: list[tuple[int, int]] = []
        self._freed: list[tuple[int, str]] = []
        self._marked = False

    def write(self, record: Record) -> None:
        if self.fenced:
            return
        if self.idle:
            self.rouse()
        data = encode(record)
        if (size := len(data)) > _COPY_BYTES:
            data = bytes(memoryview(data))  # the encoder leaves half as much again allocated
        apply(self.state, record)
        self._pending.append(data)
        self.committer.queued += size
        if not self._marked:
            self.host.unflushed[self] = None

    def rouse(self) -> None:
        self.idle, self.status, self.due = False, "running", None
        self.host.stirs(self.id)

    def mark_read(self, mail: int) -> None:
        """Delete the mail in the commit that holds what has been written so far."""
        self._read.append((self.state.seq, mail))

    def free_key(self, key: str) -> None:
        """Let a signal be sent under that key again, from the commit that holds what has been written so far."""
        self._freed.append((self.state.seq, key))

    def folded_mail(self) -> set[int]:
        """What has been read but is still in the store, provided that no commit is in flight."""
        return {mail for _, mail in self._read}

    def flush(self) -> None:
        if not self._marked:
            self._marked = True
            self.host.unflushed.pop(self, None)
            self.committer.mark(self)

    def after(self, callback: Callable[[], None]) -> None:
        """Call back once all that has been written is durable, unless fenced by then."""
        if self.fenced:
            return
        if self.stored == self.state.seq and not self._acks:
            callback()
        else:
            self._acks.append((self.state.seq, callback))
            self.flush()

    async def durable(self) -> None:
        if self.stored < self.state.seq:
            future = self.host.loop.create_future()
            self.after(lambda: resolve(future))
            await future

    def seal(self, budget: int, now: float) -> tuple[Append, int]:
        pending, seq, size = self._pending, self.stored, 0
        batches: list[Batch] = []
        while pending and (size < budget or not batches):
            chunk = pending[:_BATCH_RECORDS]
            if (taken := sum(map(len, chunk))) > _BATCH_BYTES:
                del chunk[bisect_right(list(accumulate(map(len, chunk))), _BATCH_BYTES) or 1 :]
                taken = sum(map(len, chunk))
            count = len(chunk)
            del pending[:count]
            batches.append(Batch(seq + 1, count, now, pack(chunk)))
            seq, size = seq + count, size + taken
        if pending:
            append = Append(self.id, self.epoch, self.stored, batches, "running")
            self.committer.mark(self)
        else:
            append = Append(self.id, self.epoch, self.stored, batches, self.status, self.reason, self.release, self.due)
            append.local, self._marked = self.local, False
        if self._read:
            append.read = [mail for folded, mail in self._read if folded <= seq]
            del self._read[: len(append.read)]
        append.checkpoint = self.checkpoints.offer(self, seq, size)
        return append, size

    def committed(self, append: Append, accepted: bool) -> None:
        if not accepted or append.release:
            self.drop(accepted)
            return
        stored = self.stored = append.next_seq
        acks = self._acks
        try:
            while acks and acks[0][0] <= stored and not self.fenced:
                acks.popleft()[1]()
            self.check_idle_soon()
        except Exception as error:
            self.broke(error)

    def drop(self, accepted: bool) -> None:
        self.fenced = self._marked = True
        self.committer.forget(self, sum(map(len, self._pending)))
        self._pending.clear()
        self._acks.clear()
        self.left(accepted)

    @abc.abstractmethod
    def left(self, accepted: bool) -> None:
        """The run has been released, or a write was refused because it had been taken."""

    @abc.abstractmethod
    def check_idle_soon(self) -> None: ...

    @abc.abstractmethod
    def broke(self, error: Exception) -> None: ...

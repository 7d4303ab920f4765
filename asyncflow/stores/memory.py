"""A store in this process's memory, for tests and for work that need not outlive it."""

import itertools
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from copy import copy
from heapq import heappop, heappush
from operator import attrgetter

import attrs

from asyncflow.errors import UsageError
from asyncflow.stores.protocol import (
    ENDED,
    FINAL,
    MAIL_LIMIT,
    READ_BYTES,
    UNLISTED,
    Append,
    Batch,
    Checkpoint,
    Create,
    Mail,
    Operation,
    Poll,
    Row,
    Send,
    Status,
    Transaction,
    Value,
    Work,
)


class _Run(Value):
    """Its sets are dicts, which are smaller while empty and which the garbage collector then passes over."""

    row: Row
    history: list[Batch]
    checkpoint: Checkpoint | None = None
    inbox: dict[int, tuple[float, Mail]] = {}
    keys: dict[str, None] = {}
    watchers: dict[str, None] = {}
    watching: dict[str, None] = {}


@attrs.define
class Memory:
    """The data, which several stores may share as connections share a database."""

    runs: dict[str, _Run] = attrs.Factory(dict)
    numbers: "itertools.count[int]" = attrs.Factory(lambda: itertools.count(1))
    leases: dict[str, float] = attrs.Factory(dict)
    due: dict[tuple[str | None, str], list[tuple[float, str]]] = attrs.Factory(dict)
    """Heaps by owner and machine. An entry that no longer matches its row is skipped."""
    hints: dict[str, Callable[[], None]] = attrs.Factory(dict)
    commits: int = 0


def _earlier(due: float | None, other: float) -> float:
    return other if due is None else min(due, other)


class MemoryStore:
    overlaps = False

    def __init__(self, memory: Memory | None = None) -> None:
        self._memory = memory or Memory()
        self._runs = self._memory.runs
        self._worker = ""
        self._lease: float | None = None
        self._own_commits = 0

    async def open(self, lease: float | None, hint: Callable[[], None]) -> None:
        self._worker, self._lease = str(next(self._memory.numbers)), lease
        self._memory.hints[self._worker] = hint
        self.renew()

    def within(self, connection: object) -> Transaction:
        raise UsageError("connection= needs a PostgreSQL store")

    async def close(self) -> None:
        self._memory.hints.pop(self._worker, None)
        if self._lease is not None:
            self._lease = None
            self._memory.leases[self._worker] = 0.0

    def renew(self) -> None:
        if self._lease is not None:
            self._memory.leases[self._worker] = time.monotonic() + self._lease

    def _stay_known(self) -> None:
        """A worker that was taken for dead and owns runs again must be found out again if it does not renew."""
        if self._worker not in self._memory.leases:
            self.renew()

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        self._memory.commits += 1
        self._own_commits += 1
        if len(self._memory.hints) > 1:
            for worker, hint in self._memory.hints.items():
                if worker != self._worker:
                    hint()
        accepted = []
        for op in operations:
            if isinstance(op, Append):
                accepted.append(self._append(op, now))
            else:
                accepted.append(self._create(op, now) if isinstance(op, Create) else self._send(op))
        return accepted

    def _create(self, op: Create, now: float) -> bool:
        if new := op.id not in self._runs:
            number, owner = next(self._memory.numbers), self._worker if op.owned else None
            if op.owned:
                self._stay_known()
            row = Row(number, op.id, op.machine, op.status, None, owner, op.epoch, op.batch.count, 0, None, now, now)
            self._runs[op.id] = _Run(row, [op.batch])
            self._set_due(row, op.due)
        if op.watcher in self._runs:
            self._runs[op.id].watchers[op.watcher] = None
            self._runs[op.watcher].watching[op.id] = None
        return new

    def _append(self, op: Append, now: float) -> bool:
        run = self._runs.get(op.id)
        if run is None or run.row.epoch != op.epoch or run.row.seq != op.seq:
            return False
        row = run.row
        if op.batches:
            run.history += op.batches
            row.crashes = 0
        row.seq, row.status, row.reason, row.updated = op.next_seq, op.status, op.reason, now
        for id in op.read:
            run.inbox.pop(id, None)
        if op.checkpoint:
            run.checkpoint, row.checkpoint = op.checkpoint, op.checkpoint.seq
        if op.release:
            row.owner, row.epoch = None, row.epoch + 1
        self._set_due(row, _earlier(op.due, min(due for due, _ in run.inbox.values())) if run.inbox else op.due)
        if op.status in ENDED:
            for watcher in run.watchers:
                if watcher in self._runs and self._runs[watcher].row.status not in FINAL:
                    self._post(self._runs[watcher], 0.0, now, b"", op.id)
        return True

    def _send(self, op: Send) -> bool:
        run = self._runs.get(op.id)
        if run is not None and op.key in run.keys:
            return True
        if run is None or run.row.status in FINAL:
            return False
        run.keys[op.key] = None
        if op.unblock and run.row.status == "blocked":
            run.row.status, run.row.reason = "running", None
        self._post(run, op.at if op.delayed else 0.0, op.at, op.body, None)
        return True

    def _post(self, run: _Run, due: float, at: float, body: bytes, sender: str | None) -> None:
        id = next(self._memory.numbers)
        run.inbox[id] = due, Mail(id, run.row.id, at, body, sender)
        self._set_due(run.row, _earlier(run.row.due, due))

    def _set_due(self, row: Row, due: float | None) -> None:
        row.due = due
        if row.due is not None:
            heappush(self._memory.due.setdefault((row.owner, row.machine), []), (row.due, row.id))

    def _free(self, row: Row, due: float) -> None:
        row.owner, row.epoch = None, row.epoch + 1
        self._set_due(row, due)

    def _earliest(self, owner: str | None, machine: str) -> Row | None:
        heap = self._memory.due.get((owner, machine), [])
        while heap:
            due, id = heap[0]
            row = self._runs[id].row if id in self._runs else None
            if row and row.due == due and row.owner == owner and row.status not in ("blocked", *FINAL):
                return row
            heappop(heap)
        return None

    def _take_due(self, owner: str | None, machine: str, now: float) -> Row | None:
        row = self._earliest(owner, machine)
        if row is None or row.due is None or row.due > now:
            return None
        heappop(self._memory.due[owner, machine])
        return row

    def _reclaim(self, poll: Poll) -> None:
        leases = self._memory.leases
        dead = {worker for worker, end in list(leases.items()) if end < time.monotonic()} - {self._worker}
        if not (dead or poll.unblock or poll.holding is not None):
            return
        for row in (run.row for run in self._runs.values()):
            stray = row.owner == self._worker and poll.holding is not None and row.id not in poll.holding
            if poll.unblock and row.status == "blocked" and row.machine in poll.machines:
                row.status, row.reason, stray = "running", None, True
            if stray or row.owner in dead:
                row.crashes += row.owner in dead and row.status == "running"
                self._free(row, 0.0)
        for worker in dead:
            del leases[worker]

    async def poll(self, poll: Poll) -> Work:
        self._stay_known()
        self._reclaim(poll)
        claimed: list[tuple[Row, list[Batch]]] = []
        mine: dict[str, Row] = {}
        for machine, most in poll.machines.items():
            room = min(poll.room, len(claimed) + most)
            while row := self._take_due(self._worker, machine, poll.now):
                mine[row.id] = row
            while len(claimed) < room and (row := self._take_due(None, machine, poll.now)):
                row.owner, row.epoch, mine[row.id] = self._worker, row.epoch + 1, row
                claimed.append((copy(row), []))
        mail: list[Mail] = []
        for row in mine.values():
            self._set_due(row, row.due)
            due = [each for due, each in self._runs[row.id].inbox.values() if due <= poll.now]
            mail += sorted(due, key=attrgetter("at", "id"))
        rows = [self._earliest(owner, machine) for owner in (None, self._worker) for machine in poll.machines]
        next_due = min((row.due for row in rows if row and row.due is not None), default=None)
        return Work(claimed, mail[:MAIL_LIMIT], len(mail) > MAIL_LIMIT, next_due)

    async def seize(self, id: str, until: float) -> Row | None:
        if id not in self._runs:
            return None
        self._free(self._runs[id].row, until)
        self._runs[id].row.crashes = 0
        return copy(self._runs[id].row)

    async def get(self, ids: Collection[str]) -> list[Row]:
        return [copy(self._runs[id].row) for id in ids if id in self._runs]

    async def watched_by(self, id: str) -> list[Row]:
        rows = await self.get(self._runs[id].watching if id in self._runs else ())
        return [row for row in rows if row.status not in ENDED]

    async def scan(self, machine: str | None, status: Status | None, before: int | None, limit: int) -> list[Row]:
        rows = (
            copy(run.row)
            for run in reversed(self._runs.values())
            if (before is None or run.row.number < before)
            and (run.row.machine == machine if machine else UNLISTED not in run.row.machine)
            and status in (None, run.row.status)
        )
        return list(itertools.islice(rows, limit))

    async def read(self, id: str, seq: int, limit: int, reverse: bool) -> list[Batch]:
        history = self._runs[id].history if id in self._runs else []
        index = bisect_right(history, seq, key=attrgetter("seq")) - 1
        batches, size = [], 0
        while 0 <= index < len(history) and limit > 0 and size < READ_BYTES:
            batches.append(batch := history[index])
            limit, size, index = limit - batch.count, size + len(batch.body), index + (-1 if reverse else 1)
        return batches

    async def inbox(self, id: str, limit: int) -> list[Mail]:
        unread = self._runs[id].inbox.values() if id in self._runs else ()
        return sorted((mail for _, mail in unread), key=attrgetter("at", "id"))[:limit]

    async def checkpoint(self, id: str) -> Checkpoint | None:
        return self._runs[id].checkpoint if id in self._runs else None

    async def purge(self, before: float, limit: int) -> bool:
        def needed(run: _Run) -> bool:
            return any(id in self._runs and self._runs[id].row.status not in FINAL for id in run.watchers)

        old = (id for id, run in self._runs.items() if run.row.status in FINAL and run.row.updated <= before)
        doomed = list(itertools.islice((id for id in old if not needed(self._runs[id])), limit))
        for id in doomed:
            run = self._runs.pop(id)
            for watcher in run.watchers.keys() & self._runs.keys():
                self._runs[watcher].watching.pop(id, None)
            for watched in run.watching.keys() & self._runs.keys():
                self._runs[watched].watchers.pop(id, None)
        return len(doomed) == limit

    async def version(self) -> int:
        return self._memory.commits - self._own_commits

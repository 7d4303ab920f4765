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
from asyncflow.stores.heirs import Heir
from asyncflow.stores.memory_oversight import MemoryOversight
from asyncflow.stores.memory_queues import Queues
from asyncflow.stores.priorities import claim_by_priority
from asyncflow.stores.protocol import (
    ENDED,
    FINAL,
    MAIL_BYTES,
    MAIL_LIMIT,
    READ_BYTES,
    SHORT_BATCH,
    SHORT_HISTORY,
    UNLISTED,
    Append,
    Batch,
    Checkpoint,
    Create,
    Entry,
    Mail,
    Operation,
    Poll,
    Row,
    Send,
    Status,
    Transaction,
    Value,
    Work,
    as_far_as_fit,
    commit_then_poll,
    keys_of,
    name_of,
)
from asyncflow.stores.turns import Bound, Queueing, Turns

_REFUSED = "refused"
"""Stands for the owner of a refused run that has none, which keeps it apart from those that anyone may claim."""


class _Run(Value):
    """Its sets are dicts, which are smaller while empty and which the garbage collector then passes over."""

    row: Row
    history: list[Batch]
    checkpoint: Checkpoint | None = None
    inbox: dict[int, tuple[float, Mail]] = {}
    keys: dict[str, None] = {}
    watchers: dict[str, None] = {}
    watching: dict[str, None] = {}
    refusers: tuple[str, ...] | None = None
    """None unless it has been refused, by these or by workers that have gone."""
    refusal: str | None = None
    takers: tuple[str, ...] | None = None
    """While it is on offer, the workers that may claim it."""
    since: float = 0.0
    """While its `due` is 0, when it fell due."""
    messages: dict[int, Send] = {}
    """Those of its inbox."""
    entries: dict[tuple[str, str], None] = {}
    """Those that are its own, or once were."""

    @property
    def holder(self) -> str | None:
        return self.row.owner or (None if self.refusers is None else _REFUSED)


@attrs.define
class Memory:
    """The data, which several stores may share as connections share a database."""

    runs: dict[str, _Run] = attrs.Factory(dict)
    ticks: dict[str, dict[str, _Run]] = attrs.Factory(dict)
    """Those runs again, by machine, whose machine's name ends with `UNLISTED`."""
    successors: dict[str, dict[str, None]] = attrs.Factory(dict)
    """Their ids by name, oldest first."""
    entries: dict[str, dict[str, Entry]] = attrs.Factory(dict)
    numbers: "itertools.count[int]" = attrs.Factory(lambda: itertools.count(1))
    leases: dict[str, float] = attrs.Factory(dict)
    due: dict[tuple[str | None, str], list[tuple[float, int, float, int, str]]] = attrs.Factory(dict)
    """Heaps by holder and machine, in the order of claims. An entry that no longer matches its row is skipped."""
    offers: dict[str, dict[str, dict[str, None]]] = attrs.Factory(dict)
    """For each enrolled worker and each of its machines, the runs on offer to it."""
    hints: dict[str, Callable[[], None]] = attrs.Factory(dict)
    timers: dict[str, list[tuple[float, str]]] = attrs.Factory(dict)
    """Heaps by machine, of the runs with no holder that are due at some time, and not at once."""
    queues: Queues = attrs.Factory(Queues)
    members: dict[str, tuple[str, float]] = attrs.Factory(dict)
    """What each worker said as it enrolled, and its lease."""
    schedules: dict[str, dict[str, object]] = attrs.Factory(dict)
    commits: int = 0
    mail_limit: int = MAIL_LIMIT


def _earlier(due: float | None, other: float) -> float:
    return other if due is None else min(due, other)


def _if_short(run: _Run) -> list[Batch]:
    return run.history if run.row.seq <= SHORT_HISTORY else []


def _as_much_as_fits(mail: list[Mail], most: int) -> list[Mail]:
    size = 0
    for count, each in enumerate(mail):
        if count == most or size > MAIL_BYTES:
            return mail[:count]
        size += len(each.body)
    return mail


class MemoryStore:
    overlaps = False
    _machines: Collection[str] = ()
    _leftovers = False

    def __init__(self, memory: Memory | None = None) -> None:
        self._memory = memory or Memory()
        self._runs = self._memory.runs
        self._worker = ""
        self._lease: float | None = None
        self._own_commits = self._heard = 0

    async def open(self, lease: float | None, hint: Callable[[], None]) -> None:
        self._worker, self._lease = str(next(self._memory.numbers)), lease
        self._machines, self._leftovers, self._heard = (), False, 0
        self._memory.hints[self._worker] = hint
        self.renew()

    async def open_to_read(self) -> None:
        pass

    async def enrol(self, machines: Collection[str], leftovers: bool, about: str = "{}") -> None:
        self._memory.members[self._worker] = about, self._lease or 0.0
        self._machines, self._leftovers = machines, leftovers
        self._enrol()

    def _enrol(self) -> None:
        self._memory.offers[self._worker] = {machine: {} for machine in self._machines}
        for run in self._runs.values():
            if run.takers is not None and run.row.machine in self._machines:
                self._offer(run)

    def _strike_off(self, worker: str) -> None:
        for offered in self._memory.offers.pop(worker, {}).values():
            for id in offered:
                self._offer(self._runs[id])

    async def define(self, bounds: Collection[Bound]) -> None:
        self._memory.queues.define(bounds)

    def within(self, connection: object) -> Transaction:
        raise UsageError("connection= needs a PostgreSQL store")

    async def close(self) -> None:
        self._memory.hints.pop(self._worker, None)
        self._memory.members.pop(self._worker, None)
        if self._lease is not None:
            self._lease = None
            self._memory.leases[self._worker] = 0.0
            self._machines = ()
            self._strike_off(self._worker)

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
            self._hint_to_others()
        accepted, turns = [], []
        for op in operations:
            if isinstance(op, Append):
                accepted.append(self._append(op, now))
                if op.turns is not None and accepted[-1]:
                    turns.append((op.id, self._runs[op.id].row.priority, op.turns))
            else:
                accepted.append(self._create(op, now) if isinstance(op, Create) else self._send(op))
        if turns:
            self._serve(turns, now)
        return accepted

    def _hint_to_others(self) -> None:
        for worker, hint in self._memory.hints.items():
            if worker != self._worker:
                hint()

    def _is_blocked(self, id: object) -> bool:
        return self._runs[str(id)].row.status == "blocked"

    def _serve(self, turns: list[tuple[str, int, Turns]], now: float) -> None:
        for id in self._memory.queues.serve(turns, now, self._is_blocked):
            if self._runs[id].row.owner is None:
                self._set_due(self._runs[id].row, 0.0, 0.0)

    def _create(self, op: Create, now: float) -> bool:
        if op.after is None:
            new = op.id not in self._runs and op.id not in self._memory.successors
        else:
            last = self._newest(name_of(op.id))
            new = last is not None and last.id == op.after and last.status in FINAL
        if op.watchers_epoch is not None:
            new = new and op.watcher in self._runs and self._runs[op.watcher].row.epoch == op.watchers_epoch
        if new:
            self._make(op, now)
        if op.watcher in self._runs and op.id in self._runs:
            self._runs[op.id].watchers[op.watcher] = None
            self._runs[op.watcher].watching[op.id] = None
        return new

    def _make(self, op: Create, now: float) -> None:
        number, owner = next(self._memory.numbers), self._worker if op.owned else None
        if op.owned:
            self._stay_known()
        row = Row(number, op.id, op.machine, op.status, None, owner, op.epoch, op.batch.count, 0, None, now, now)
        row.priority, self._runs[op.id] = op.priority, _Run(row, [op.batch])
        row.parent, row.labels = op.watcher, op.labels
        if op.due is not None:
            self._set_due(row, op.due, now)
        if op.machine[-1:] == UNLISTED:
            self._memory.ticks.setdefault(op.machine, {})[op.id] = self._runs[op.id]
        if op.after is not None:
            last = self._runs[op.after].row
            last.superseded, last.epoch = True, last.epoch + 1
            self._memory.successors.setdefault(name_of(op.id), {})[op.id] = None
        if isinstance(op, Heir) and op.keeps in self._runs:
            self._runs[op.keeps].watchers[op.id] = self._runs[op.id].watching[op.keeps] = None
        for message in op.messages:
            self._deliver(self._runs[op.id], message)

    def _newest(self, name: str) -> Row | None:
        run = self._runs.get(next(reversed(self._memory.successors.get(name, [name]))))
        return run.row if run else None

    def _put(self, entry: Entry) -> None:
        if (run := self._runs.get(entry.run)) is not None:
            space = self._memory.entries.setdefault(entry.space, {})
            if not (entry.first_wins and entry.key in space):
                if entry.key in space:
                    del self._runs[space[entry.key].run].entries[entry.space, entry.key]
                space[entry.key] = Entry(entry.run, entry.space, entry.key, entry.value)
                run.entries[entry.space, entry.key] = None

    def _drop_entry(self, id: str, space: str, key: str) -> None:
        entries = self._memory.entries
        if key in entries.get(space, ()) and entries[space][key].run == id:
            del entries[space][key]
            if not entries[space]:
                del entries[space]

    def _hand_over(self, run: _Run, successor: Create | None, now: float) -> None:
        if successor is None:
            run.row.status = "running"
        elif successor.messages or isinstance(successor, Heir) or run.messages:
            self._make(successor, now)
            for id, message in run.messages.items():
                del run.inbox[id]
                self._deliver(self._runs[successor.id], message)
            run.messages.clear()

    def _append(self, op: Append, now: float) -> bool:
        run = self._runs.get(op.id)
        if run is None or run.row.epoch != op.epoch or run.row.seq != op.seq:
            return False
        row = run.row
        if op.batches:
            run.history += op.batches
            row.crashes = 0
        row.seq, row.status, row.reason, row.updated = op.next_seq, op.status, op.reason, now
        if op.checkpoint:
            run.checkpoint, row.checkpoint = op.checkpoint, op.checkpoint.seq
        if op.read or op.freed or op.unwatched:
            self._forget(run, op)
        for entry in op.entries:
            self._put(entry)
        if (run.messages or op.successor) and op.status == "completed":
            self._hand_over(run, op.successor, now)
        if op.forgive:
            run.refusers = None
        if run.takers is not None:
            self._withdraw(run)
        if refuses := op.release and op.refuses:
            refusers = {*(run.refusers or ()), row.owner}
            run.refusers, run.refusal = tuple(filter(refusers.__contains__, self._memory.offers)), op.reason
        if op.release:
            row.owner, row.epoch = None, row.epoch + 1
        if run.inbox or op.due is not None or row.due is not None:
            self._set_due(
                row, _earlier(op.due, min(due for due, _ in run.inbox.values())) if run.inbox else op.due, 0.0
            )
        if refuses:
            self._offer(run)
        if op.status in ENDED:
            for watcher in run.watchers:
                if watcher in self._runs and self._runs[watcher].row.status not in FINAL:
                    self._post(self._runs[watcher], 0.0, now, b"", op.id)
        return True

    def _forget(self, run: _Run, op: Append) -> None:
        for id in op.read:
            run.inbox.pop(id, None)
            run.messages.pop(id, None)
        for key in op.freed:
            run.keys.pop(key, None)
            self._drop_entry(op.id, keys_of(op.id), key)
        for child in op.unwatched:
            if child in run.watching:
                del run.watching[child], self._runs[child].watchers[op.id]

    def _send(self, op: Send) -> bool:
        run = self._runs.get(op.id)
        if run is not None and op.key in run.keys:
            return True
        if op.is_message and op.key in self._memory.entries.get(keys_of(op.id), ()):
            return True
        if run is None or run.row.status in FINAL:
            return False
        self._deliver(run, op)
        return True

    def _deliver(self, run: _Run, op: Send) -> None:
        run.keys[op.key] = None
        if op.unblock and run.refusers is not None:
            self._reopen(run, ())
        if not op.delayed:
            self._bring_back(run, op.at)
        self._post(run, op.at if op.delayed else 0.0, op.at, op.body, None)
        if op.is_message:
            run.messages[next(reversed(run.inbox))] = op
            self._put(Entry(run.row.id, keys_of(op.id), op.key, b""))

    def _bring_back(self, run: _Run, at: float) -> None:
        for id in reversed(run.inbox):
            due, mail = run.inbox[id]
            if due == 0 and mail.sender is None:
                if mail.at <= at:
                    break
                run.inbox[id] = due, Mail(id, mail.run, at, mail.body, None)

    def _post(self, run: _Run, due: float, at: float, body: bytes, sender: str | None) -> None:
        id = next(self._memory.numbers)
        run.inbox[id] = due, Mail(id, run.row.id, at, body, sender)
        since = run.since if run.row.due == 0 else _earlier(run.row.due, at)
        self._set_due(run.row, _earlier(run.row.due, due), since)

    def _set_due(self, row: Row, due: float | None, since: float) -> None:
        run = self._runs[row.id]
        row.due, run.since = due, since
        if due is not None and run.takers is None:
            entry = due, -row.priority, since, row.number, row.id
            heappush(self._memory.due.setdefault((run.holder, row.machine), []), entry)
            if due and run.holder is None:
                heappush(self._memory.timers.setdefault(row.machine, []), (due, row.id))

    def _free(self, run: _Run, due: float) -> None:
        run.row.owner, run.row.epoch = None, run.row.epoch + 1
        self._set_due(run.row, due, 0.0)

    def _takers(self, run: _Run) -> tuple[str, ...]:
        enrolled, refusers = self._memory.offers.items(), run.refusers or ()
        return tuple(worker for worker, machines in enrolled if run.row.machine in machines and worker not in refusers)

    def _offer(self, run: _Run) -> None:
        self._withdraw(run)
        row, run.takers = run.row, self._takers(run)
        for worker in run.takers:
            self._memory.offers[worker][row.machine][row.id] = None
        if not run.takers:
            row.status, row.reason = "blocked", run.refusal
        elif row.status == "blocked":
            row.status, row.reason, row.due = "running", None, 0.0

    def _withdraw(self, run: _Run) -> None:
        for worker in run.takers or ():
            self._memory.offers.get(worker, {}).get(run.row.machine, {}).pop(run.row.id, None)
        run.takers = None

    def _reopen(self, run: _Run, refusers: tuple[()] | None) -> None:
        self._withdraw(run)
        run.refusers = refusers
        if run.row.status == "blocked":
            run.row.status, run.row.reason = "running", None

    def _earliest(self, holder: str | None, machine: str) -> _Run | None:
        heap = self._memory.due.get((holder, machine))
        while heap:
            due, _, since, _, id = heap[0]
            run = self._runs.get(id)
            listed = run and (run.row.due, run.since, run.holder, run.takers) == (due, since, holder, None)
            if run and listed and run.row.status not in ("blocked", *FINAL):
                return run
            heappop(heap)
        return None

    def _take_due(self, holder: str | None, machine: str, now: float) -> _Run | None:
        run = self._earliest(holder, machine)
        if run is None or run.row.due is None or run.row.due > now:
            return None
        heappop(self._memory.due[holder, machine])
        return run

    def _take_offered(self, machine: str, now: float) -> _Run | None:
        for id in self._memory.offers.get(self._worker, {}).get(machine, ()):
            run = self._runs[id]
            if run.row.due is not None and run.row.due <= now:
                self._withdraw(run)
                return run
        return None

    def _reclaim(self, poll: Poll) -> None:
        leases = self._memory.leases
        dead = [worker for worker, end in list(leases.items()) if end < time.monotonic() and worker != self._worker]
        if not dead and poll.holding is None:
            return
        for run in self._runs.values():
            row = run.row
            stray = row.owner == self._worker and poll.holding is not None and row.id not in poll.holding
            if stray or row.owner in dead:
                row.crashes += row.owner in dead and row.status == "running"
                self._free(run, 0.0)
        for worker in dead:
            del leases[worker]
            self._strike_off(worker)

    exchange = commit_then_poll

    async def poll(self, poll: Poll) -> Work:
        self._stay_known()
        if self._machines and self._worker not in self._memory.offers:
            self._enrol()
        self._reclaim(poll)
        queues = self._memory.queues
        if queues.must_serve(poll.now, self._is_blocked):
            self._serve([], poll.now)
            self._hint_to_others()
        granted, self._heard = queues.granted_after(self._heard if poll.holding is None else 0)
        tickets = [each for each in granted if self._runs[each.run].row.owner == self._worker]
        mine: dict[str, _Run] = {}
        for machine in poll.machines:
            while run := self._take_due(self._worker, machine, poll.now):
                mine[run.row.id] = run
            while run := self._take_due(_REFUSED, machine, poll.now):
                self._offer(run)
        taken = self._claim(poll)
        claimed = list(zip([copy(run.row) for run in taken], as_far_as_fit(map(_if_short, taken)), strict=True))
        mine |= {run.row.id: run for run in taken}
        tickets += queues.of_claimed([row for row, _ in claimed], poll.ordered)
        mail: list[Mail] = []
        for run in mine.values():
            self._set_due(run.row, run.row.due, run.since)
            mail += sorted([each for due, each in run.inbox.values() if due <= poll.now], key=attrgetter("at", "id"))
        holders = (_REFUSED, self._worker) if self._leftovers else (None, _REFUSED, self._worker)
        runs = [self._earliest(holder, machine) for holder in holders for machine in poll.machines]
        next_due = min((run.row.due for run in runs if run and run.row.due is not None), default=None)
        fitting = _as_much_as_fits(mail, self._memory.mail_limit)
        return Work(claimed, fitting, len(fitting) < len(mail), next_due, tickets, queues.next_grant())

    def _ripen(self, machine: str, now: float) -> None:
        """Runs whose time has come join those that are due at once, among which the heap gives the order of claims."""
        timers = self._memory.timers.get(machine)
        while timers and timers[0][0] <= now:
            due, id = heappop(timers)
            if (run := self._runs.get(id)) and run.row.due == due and run.holder is None:
                self._set_due(run.row, 0.0, due)

    def _claim(self, poll: Poll) -> list[_Run]:
        taken: list[_Run] = []
        left = dict(poll.machines)

        def take(run: _Run) -> None:
            run.row.owner, run.row.epoch = self._worker, run.row.epoch + 1
            taken.append(run)

        def best(machine: str) -> int | None:
            self._ripen(machine, poll.now)
            run = self._earliest(None, machine)
            return run.row.priority if run and run.row.due == 0 else None

        def claim(machine: str, most: int, lowest: int) -> int:
            count = 0
            while count < most and (run := self._earliest(None, machine)):
                if run.row.due != 0 or run.row.priority < lowest:
                    break
                take(run)
                count += 1
            return count

        for machine in poll.machines:
            while len(taken) < poll.room and left[machine] > 0 and (run := self._take_offered(machine, poll.now)):
                take(run)
                left[machine] -= 1
        if not self._leftovers:
            claim_by_priority(left, poll.room - len(taken), best, claim)
        return taken

    async def seize(self, id: str, until: float) -> Row | None:
        if (run := self._runs.get(id)) is None:
            return None
        self._reopen(run, None)
        self._free(run, until)
        run.row.crashes = 0
        return copy(run.row)

    async def has_other_taker(self, id: str) -> bool:
        return id in self._runs and any(worker != self._worker for worker in self._takers(self._runs[id]))

    async def get(self, ids: Collection[str]) -> list[Row]:
        return [copy(self._runs[id].row) for id in ids if id in self._runs]

    async def endings(self, ids: Collection[str]) -> list[tuple[Row, list[Batch]]]:
        found = []
        for row in await self.get(ids):
            history = self._runs[row.id].history if row.status in ENDED and row.id in self._runs else []
            found.append((row, [batch for batch in history[-1:] if len(batch.body) < SHORT_BATCH]))
        return found

    async def newest(self, name: str) -> Row | None:
        return copy(self._newest(name))

    async def entries(self, space: str, keys: Collection[str] | None) -> list[Entry]:
        found = self._memory.entries.get(space, {})
        return [found[key] for key in (found if keys is None else keys) if key in found]

    async def watched_by(self, id: str) -> list[Row]:
        rows = await self.get(self._runs[id].watching if id in self._runs else ())
        return [row for row in rows if row.status not in ENDED]

    async def scan(self, machine: str | None, status: Status | None, before: int | None, limit: int) -> list[Row]:
        runs = self._memory.ticks.get(machine, {}) if machine and machine.endswith(UNLISTED) else self._runs
        rows = (
            copy(run.row)
            for run in reversed(runs.values())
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

    async def queueing(self, id: str) -> list[Queueing]:
        return self._memory.queues.queueing(id)

    async def purge(self, before: float, limit: int) -> bool:
        def is_spent(run: _Run) -> bool:
            watchers = (self._runs[id].row.status for id in run.watchers if id in self._runs)
            if run.row.status == "failed" and UNLISTED in run.row.machine and run.holder is None:
                return all(status == "completed" for status in watchers)
            return run.row.status in FINAL and all(status in FINAL for status in watchers)

        old = (id for id, run in self._runs.items() if run.row.updated <= before and is_spent(run))
        doomed = list(itertools.islice(old, limit))
        self._drop(doomed)
        return bool(doomed)  # what they watched may be next

    def _drop(self, doomed: Collection[str]) -> None:
        for id in doomed:
            run = self._runs.pop(id)
            self._withdraw(run)
            self._memory.ticks.get(run.row.machine, {}).pop(id, None)
            if id in (successors := self._memory.successors.get(name_of(id), {})):
                del successors[id]
                if not successors:
                    del self._memory.successors[name_of(id)]
            for space, key in run.entries:
                self._drop_entry(id, space, key)
            for watcher in run.watchers.keys() & self._runs.keys():
                self._runs[watcher].watching.pop(id, None)
            for watched in run.watching.keys() & self._runs.keys():
                self._runs[watched].watchers.pop(id, None)

    def _erase(self, ids: Collection[str], now: float) -> None:
        self._memory.commits += 1
        self._serve([(id, 0, Turns(ends_all=True)) for id in ids], now)
        self._drop(ids)
        for row in filter(None, [self._newest(name_of(id)) for id in ids]):
            row.superseded = False
        self._hint_to_others()

    def oversight(self) -> MemoryOversight:
        return MemoryOversight(self._memory, self._erase)

    async def version(self) -> int:
        return self._memory.commits - self._own_commits

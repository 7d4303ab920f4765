"""What the store has accepted and what task code has seen, checked against each other as they happen.

It reads stored records, but shares no logic with the fold.
"""

import asyncio
import contextlib
import json
from collections import Counter, defaultdict

from asyncflow import current
from asyncflow.core import records as r
from asyncflow.core.excerpts import Excerpted, has_excerpts
from asyncflow.core.names import BRANCH, CALL, show
from asyncflow.stores.protocol import Append, Create, Send

QUARANTINED = "its worker died"


def _here():
    """The run that records the calling task, which for one on another task list is not `run_id`, and its key."""
    return current().run.id, current().idempotency_key


class Book:
    """One run's stored history, and what follows from it."""

    was_blocked = False

    def __init__(self):
        self.records = []
        self.bodies = {}
        self.grant = None
        """The connection that may append, and the epoch that it was given."""
        self.outputs = {}
        self.keys = set()
        self.calls = {}
        """Calls, forks and child runs that have certainly not ended."""
        self.waits = {}
        self.unread = {}
        self.signals = Counter()

    def records_of(self, batch):
        if has_excerpts(batch.body):
            return r.decode_batch(Excerpted(batch.seq, batch.body).whole(self.bodies).array)
        return r.unpack(batch.body)

    def count(self, kind):
        return sum(type(record) is kind for record in self.records)


class Ledger:
    mended = False
    """Whether the cause of the programs' lasting failures is gone."""
    reset = False
    """Whether anything has begun afresh, and so may have new idempotency keys."""
    dropped = False
    """Whether work has been dropped without its clean-up, by a rewind or a forced cancel."""

    def __init__(self, send_signal, on_choice):
        self.books, self.violations = defaultdict(Book), []
        self._send_signal, self._on_choice = send_signal, on_choice
        self._outcomes = defaultdict(list)
        self._work_of, self._key_of, self._finished = {}, {}, set()
        self._holders, self._tried = defaultdict(dict), set()
        self._choices, self._wanted, self._takers = {}, set(), {}
        self._debts, self._excused, self._marks = set(), set(), defaultdict(set)

    def demand(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    # From the store.

    def granted(self, id, store, epoch):
        self.books[id].grant = store, epoch

    def accepted(self, store, operation, now):
        id, book = operation.id, self.books[operation.id]
        if type(operation) is Send:
            record = r.decode(operation.body)
            if type(record) is r.Signalled and not book.signals[record.value]:
                book.unread.setdefault(record.value, (record.event, now))
            return
        if type(operation) is Create:
            self.demand(not book.records, f"run {id} was created twice")
            book.grant = (store, operation.epoch) if operation.owned else None
        else:
            fresh = book.grant == (store, operation.epoch) and operation.seq == len(book.records)
            self.demand(fresh, f"a stale write to run {id} was accepted")
            if operation.status == "blocked":
                book.was_blocked = True
                self.demand(QUARANTINED in operation.reason, f"run {id} was blocked: {operation.reason}")
            if operation.release:
                book.grant = None
        for batch in operation.batches if type(operation) is Append else [operation.batch]:
            book.bodies[batch.seq] = batch.body
            for record in book.records_of(batch):
                book.records.append(record)
                self._note(id, book, record)

    def _note(self, id, book, record):
        match record:
            case r.Called() | r.Forked() | r.Spawned():
                book.calls[record.path] = None
            case r.Done() | r.Returned() | r.Failed() | r.Stopped() | r.Skipped() | r.Looped():
                self._ended(id, book, record)
            case r.Waiting():
                book.waits[record.path] = record
            case r.Woke(event=None):
                wait = book.waits[record.path]
                early = [
                    value for value, (event, at) in book.unread.items() if event in wait.events and at < wait.deadline
                ]
                self.demand(not early, f"a deadline in run {id} beat the signals {early}, which were stored before it")
            case r.Signalled():
                book.unread.pop(record.value, None)
                book.signals[record.value] += 1
                self.demand(book.signals[record.value] == 1, f"run {id} got the signal {record.value} twice")
            case r.Resumed():  # signals that were sent while it was cancelled have been refused
                self._wanted = {place for place in self._wanted if place[0][0] != id}
            case r.Rewound() | r.Cancelled(force=True):
                self.reset = self.dropped = True
                book.calls.clear()
        if getattr(record, "reopen", None) or type(record) is r.Reopened:
            self.reset = True

    def _ended(self, id, book, record):
        path = record.path
        if type(record) is not r.Looped:
            book.calls.pop(path, None)
        beneath = [show(call) for call in book.calls if call.startswith((path + CALL, path + BRANCH))]
        self.demand(not beneath, f"{show(path)} of run {id} ended early, before {beneath}")
        if type(record) is r.Skipped:
            book.outputs.pop(path, None)
        if type(record) is not r.Done or (outcome := json.loads(record.value)) is None:
            return
        key, value = outcome["key"], outcome["value"]
        self.demand(key not in book.keys, f"the outcome of {show(path)} of run {id} was recorded twice")
        book.keys.add(key)
        self._outcomes[key].append(value)
        if work := self._work_of.get((id, key)):
            self._finished.add(work)
            if work[1] == "mark":
                self._marks[value].add(key)
        if CALL not in path:
            book.outputs[path] = value

    # From task code.

    def began(self, task, step, args):
        key, work = current().idempotency_key, (current().run_id, task, step, args)
        other = self._work_of.setdefault(_here(), work)
        self.demand(other == work, f"{work} has the key of {other}")
        self.demand(self._key_of.setdefault(work, key) == key or self.reset, f"the key of {work} changed")
        store = asyncio.get_running_loop().process.store
        self.demand(store.holds_its_lease(), f"{current().state} began on a worker whose lease had run out")
        if key in self.books[id := _here()[0]].keys:
            # A worker that has lost the run cannot know what has finished since.
            self.demand(not store.knows_that_it_owns(id), f"{current().state} of run {id} ran after it had finished")

    @contextlib.contextmanager
    def holding(self, key, places):
        """A call counts for as long as its worker lives and still has the run, as it had when the call began."""
        process, id, holders, me = asyncio.get_running_loop().process, _here()[0], self._holders[key], object()
        if process.store.knows_that_it_owns(id):
            holders[me] = process, self.books[id], self.books[id].grant, current().state
        inside = [name for process, book, grant, name in holders.values() if not process.dead and book.grant == grant]
        self.demand(len(inside) <= places, f"the limit {key} was exceeded, by {inside}")
        try:
            yield
        finally:
            holders.pop(me, None)

    def is_first_try(self):
        is_first = _here() not in self._tried
        self._tried.add(_here())
        return is_first

    def needs_finished(self, task, step, args):
        work = (current().run_id, task, step, args)
        self.demand(work in self._finished, f"{current().state} began before {work} was durable")

    def consumed(self, outcome):
        durable = outcome["value"] in self._outcomes[outcome["key"]]
        self.demand(durable, f"{current().state} was handed {outcome}, which is not durable")

    def chose(self, step, x, value):
        """Where timing decides, every rerun must see what the first did."""
        if (place := (_here(), step.id, x)) not in self._choices:
            self._on_choice()
        first = self._choices.setdefault(place, value)
        self.demand(first == value, f"a rerun of {current().state} saw {value} at step {step.id}, and not {first}")
        return value

    def has_chosen(self, step, x):
        return (_here(), step.id, x) in self._choices

    def wants(self, step, x):
        if (place := (_here(), step.id, x)) not in self._wanted:
            self._wanted.add(place)
            self._send_signal(current().run_id, step.events)

    def woke(self, step, x, value):
        if value != "late":
            place, book = (_here(), step.id, x), self.books[current().run_id]
            self.demand(self._takers.setdefault(value, place) == place, f"two waits consumed the signal {value}")
            self.demand(book.signals[json.dumps(value).encode()], f"the signal {value} was seen before it was durable")
        return self.chose(step, x, value)

    def owes_clean_up(self, step, x):
        self._debts.add(debt := f"release {current().state} {current().idempotency_key} {step.id} {x}")
        return debt

    def excuse(self, debt):
        self._excused.add(debt)

    # Once every run has settled.

    def check_clean_ups(self):
        for debt in sorted(self._debts):
            allowed = (0, 1) if self.dropped or debt in self._excused else (1,)
            times = len(self._marks[debt])
            self.demand(times in allowed, f"the clean-up {debt!r} was done {times} times")

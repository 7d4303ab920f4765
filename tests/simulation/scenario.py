"""One seed from start to finish: start runs, harass them, heal the faults, and demand that all is well."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter

from asyncflow import Client, RunCancelled, RunFailed, RunFinished, RunNotFound, StoreError, UsageError
from asyncflow.core import records as r
from asyncflow.core.names import show
from asyncflow.stores.protocol import ENDED, FINAL, Append, Create
from tests.simulation.interpreter import library, machine_for
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Stuck
from tests.simulation.model import Model
from tests.simulation.programs import EVENTS, Program
from tests.simulation.world import World

_PATIENCE = 45
"""Virtual seconds without a new record before a healed world counts as stuck. Quarantine can take 30."""
_MOST_REPAIRS = 12


class Violation(AssertionError):
    def __init__(self, seed, violations):
        super().__init__(f"seed {seed}: {violations[0]}\nsee it with: python -m tests.simulation {seed} 1 --trace")
        self.violations = violations


class Scenario:
    def __init__(self, seed):
        self.seed, self.world = seed, World(seed)
        world, self._random = self.world, self.world.random
        self.program = Program(self._random)
        self._machine = machine_for(self.program)
        self._ledger = world.ledger = Ledger(self._post, world.ambush)
        world.machines, world.resources = (self._machine, library), {Program: self.program}
        self._inputs = {f"run{number}": number for number in range(self._random.choice((1, 1, 2, 3)))}
        self._operator = world.connect("operator")
        self._errands, self._numbers = [], itertools.count()
        self._asked, self._cancelled, self._signals = Counter(), set(), set()

    def play(self):
        world = self.world
        with world.installed():
            try:
                world.loop.run_until_complete(self._main())
            except (AssertionError, Stuck) as error:
                self._ledger.violations.append(str(error))
            violations = list(self._ledger.violations)
        if violations:
            raise Violation(self.seed, violations)

    def story(self):
        """All that happened, in order."""
        lines = [str(self.program), str(self.world.weather)]
        for time, who, what in self.world.trace:
            lines.append(f"{time:9.6f} {who} {what if isinstance(what, str) else _told(what, self._ledger)}")
        return show("\n".join(lines))

    async def _main(self):
        world, random = self.world, self._random
        self._operator.client = Client(self._operator.store, tuning=world.tuning)
        for _ in range(random.randint(1, 3)):
            world.hire()
        await asyncio.sleep(0.01)
        for id in self._inputs:
            self._insist(self._start, id)
        faults = [world.kill, world.restart, world.freeze, world.block_loop, world.lose_lease, world.cut_off]
        requests = [self._cancel, self._retry, self._rewind, self._early_signal]
        mischief = [each for each in faults + requests if random.random() < 0.5]
        pace = random.choice((0.02, 0.1, 0.3))
        # Faults that all came before the first claim would find nothing to break.
        await self._until(lambda: any(book.calls for book in self._ledger.books.values()), random.choice((0, 1, 1)))
        for _ in range(random.randint(0, 8) if mischief else 0):
            await asyncio.sleep(random.uniform(0, pace))
            if (act := random.choice(mischief)) in faults:
                act(random.choice(world.workers))
            else:
                self._ask(random.choice([self._operator, *world.workers]), act, random.choice(list(self._inputs)))
        await self._until(self._is_quiet, random.choice((0, 0.5, 2)))
        world.heal()
        await self._settle()
        self._check_runs()
        await self._check_leaks()

    # Requests, which are made through any process and may die with it.

    def _ask(self, process, request, *args, delay=0.0, insist=False):
        async def errand():
            await asyncio.sleep(delay)
            while (client := process.client) is not None:
                try:
                    return await request(client, *args)
                except (StoreError, RunNotFound):
                    if not insist:
                        return
                except UsageError:
                    if process.client is not None:
                        raise
                await asyncio.sleep(0.02)

        errand.__name__ = request.__name__
        self._errands.append((process, self.world.spawn(process, errand)))

    def _insist(self, request, *args, delay=0.0):
        """Through a worker, and again through the operator, who does not give up."""
        if self._random.random() < 0.7:
            self._ask(self._random.choice(self.world.workers), request, *args, delay=delay)
        self._ask(self._operator, request, *args, delay=delay + self._random.choice((0, 0.03)), insist=True)

    def _post(self, id, events):
        """One of each, so that a wait for either never takes the last that another could use."""
        for event in events:
            value = f"{event}{next(self._numbers)}"
            self._insist(self._signal, id, event, value, delay=self._random.choice((0, 0.01, 0.05, 0.2)))

    async def _start(self, client, id):
        delay, priority = self._random.choice((None, None, None, 0.05)), self._random.choice((0, 0, 1, -1))
        run = await client.start(self._machine, self._inputs[id], id=id, delay=delay, priority=priority)
        assert self._ledger.books[id].records, f"the start of {id} was acknowledged before it was stored"
        with contextlib.suppress(RunFailed, RunCancelled):
            result = await run.result()
            for outcome in [result] if result is None or "key" in result else result.values():
                assert outcome is None or outcome["key"] in self._ledger.books[id].keys, f"{id} gave {result} too soon"

    async def _signal(self, client, id, event, value):
        with contextlib.suppress(RunFinished):
            await (await client.get(id)).signal(event, value, key=value)
            self._signals.add((id, json.dumps(value).encode()))

    async def _early_signal(self, client, id):
        self._post(id, EVENTS)

    async def _cancel(self, client, id):
        run = await client.get(id)
        self._asked[id, r.Cancelled] += 1
        await run.cancel(force=self._random.random() < 0.15)
        if not any(type(each) is r.Closed and each.status in FINAL for each in self._ledger.books[id].records):
            self._cancelled.add(id)

    async def _mend(self, id, kind, request):
        self._asked[id, kind] += 1
        records = self._ledger.books[id].records
        before = len(records)
        try:
            await request
        except (UsageError, RunFinished):
            return False
        # Like requests that overlap may land as one, and a retry may only unblock.
        landed = any(type(record) is kind for record in records[before:])
        assert landed or (kind is r.Retried and self._ledger.books[id].was_blocked), f"run {id} was not {kind.__name__}"
        return True

    async def _retry(self, client, id):
        self._ledger.mended = True
        return await self._mend(id, r.Retried, (await client.get(id)).retry())

    async def _rewind(self, client, id, state=None):
        run = await client.get(id)
        await self._mend(id, r.Rewound, run.rewind(state or self._random.choice(self.program.states).name))

    async def _repair(self, client, id):
        """What a person would do about a run that has stopped."""
        book = self._ledger.books[id]
        closed = book.records[-1] if self.world.memory.runs[id].row.status == "failed" else None
        if closed is not None:
            expected = ("Broken", "UsageError") if self.program.compensates else ("Broken",)
            assert closed.failure.type in expected, f"run {id} failed: {closed.failure}"
        if (closed and closed.failure.type == "UsageError") or not await self._retry(client, id):
            if closed is None or book.records[-1] is not closed:
                return
            assert self.program.compensates, f"run {id} cannot be retried, though nothing in it compensates"
            for state in (await (await client.get(id)).describe()).states:
                if state.status == "failed":
                    await self._rewind(client, id, state.name.partition("/")[0])

    # The end.

    def _rows(self):
        return [run.row for run in self.world.memory.runs.values()]

    def _is_quiet(self):
        self._errands = [(process, task) for process, task in self._errands if not (task.done() or process.dead)]
        return not self._errands and all(row.status in FINAL or _has_failed(row) for row in self._rows())

    async def _until(self, condition, seconds):
        deadline, pause = self.world.loop.now + seconds, 0.05
        while not condition() and self.world.loop.now < deadline and not self._ledger.violations:
            await asyncio.sleep(pause := min(pause * 1.1, 1))
        assert not self._ledger.violations, "gave up"
        return condition()

    async def _settle(self):
        def blocked():
            return [row for row in self._rows() if row.status == "blocked"]

        repairs = Counter()
        while True:
            progress = sum(row.seq for row in self._rows())
            if not await self._until(lambda: self._is_quiet() or blocked(), _PATIENCE):
                unsettled = [(row.id, row.status) for row in self._rows() if row.status not in ENDED]
                moved = sum(row.seq for row in self._rows()) > progress and self.world.loop.now < 3 * _PATIENCE
                assert moved, (
                    f"never settled: {unsettled or [(each.name, task.get_name()) for each, task in self._errands]}"
                )
                continue
            stopped = blocked() or [row for row in self._rows() if row.id in self._inputs and row.status == "failed"]
            if not stopped:
                return
            for row in stopped:
                repairs[row.id] += 1
                assert repairs[row.id] <= _MOST_REPAIRS, f"run {row.id} stays {row.status}: {row.reason}"
                errand = self.world.spawn(self._operator, self._repair, self._operator.client, row.id)
                assert await self._until(errand.done, _PATIENCE), f"the repair of run {row.id} hangs"

    def _check_runs(self):
        ledger, runs = self._ledger, self.world.memory.runs
        for id, input in self._inputs.items():
            book, status = ledger.books[id], runs[id].row.status
            for kind in (r.Rewound, r.Retried, r.Cancelled):
                repeats = 2 * (kind is r.Cancelled and book.was_blocked)  # a worker that refuses a run sends them again
                asked = self._asked[id, kind] * (1 + repeats)
                assert book.count(kind) <= asked, f"run {id} was {kind.__name__} more than was asked"
            if status == "cancelled":
                assert book.count(r.Cancelled), f"run {id} is cancelled for no reason"
                continue
            unread = [r.decode(mail.body) for _, mail in runs[id].inbox.values() if mail.body]
            too_late = any(type(record) is r.Cancelled for record in unread)
            assert too_late or id not in self._cancelled, f"a cancel of run {id} was lost"
            model = Model(self.program)
            model.check_states(input, book.outputs)
            for name, step, x in model.added:
                values = [each.outputs[name] for each in ledger.books.values() if name in each.outputs]
                assert len(values) == 1, f"the added state {name} of run {id} ran {len(values)} times"
                model.check(step, x, values[0])
            for name, output in book.records[-1].outputs.items():
                value = output.value and json.loads(output.value)["value"]
                assert value == book.outputs.get(name), f"wrong result: run {id} gave {value} for {name}"
        for id, value in sorted(self._signals):
            kept = runs[id].row.status in FINAL and any(value in mail.body for _, mail in runs[id].inbox.values())
            assert kept or ledger.books[id].signals[value], f"run {id} lost the signal {value}"
        ledger.check_clean_ups()

    async def _check_leaks(self):
        world = self.world

        def leaks():
            opened = [(worker, worker.client._worker) for worker in world.workers if worker.client]
            return [
                (worker.name, *held)
                for worker, its in opened
                if any(held := (worker.concurrency - its.services.slots.free, its.committer.queued, its.table.active))
            ]

        def tasks():
            return [task for process in world.processes if not process.dead for task in process.tasks]

        assert await self._until(lambda: not leaks(), 5), f"slots, queued bytes or runs leaked: {leaks()}"
        left = world.memory.queues.of_claimed(self._rows(), ())
        assert not left, f"places leaked: {left}"
        for worker in world.workers:
            world.dismiss(worker)
        world.spawn(self._operator, self._operator.client.aclose)
        assert await self._until(lambda: not tasks(), 10), f"tasks leaked: {tasks()}"


def _has_failed(row):
    """For good: it has no mail left to read."""
    return row.status == "failed" and row.due is None and row.owner is None


def _told(operation, ledger):
    if not isinstance(operation, Append | Create):
        return f"sends {operation.id} {r.decode(operation.body)}"
    released = " and releases it" if getattr(operation, "release", False) else ""
    lines = [f"leaves {operation.id} {operation.status}{released}"]
    for batch in operation.batches if isinstance(operation, Append) else [operation.batch]:
        for seq, record in enumerate(ledger.books[operation.id].records_of(batch), batch.seq):
            fields = [getattr(record, name) for name in record.__struct_fields__]
            told = " ".join(str(each.type if isinstance(each, r.Failure) else each) for each in fields if each)
            lines.append(f"{seq:16} {type(record).__name__} {told:.200}".replace("\\x1f", "/").replace("\\x1e", "/"))
    return "\n".join(lines)

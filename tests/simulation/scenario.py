"""One seed from start to finish: start work, harass it, heal the faults, and demand that all is well."""

import asyncio
from collections import Counter

from asyncflow import Client
from asyncflow.core import records as r
from asyncflow.core.names import show
from asyncflow.stores.protocol import ENDED, FINAL, UNLISTED, Send
from tests.simulation.errands import Errands
from tests.simulation.ledger import QUARANTINED
from tests.simulation.loop import Stuck
from tests.simulation.workloads.deploys import Deploys
from tests.simulation.workloads.flows import Flows
from tests.simulation.workloads.housekeeping import Housekeeping
from tests.simulation.workloads.lines import Lines
from tests.simulation.workloads.mailboxes import Mailboxes
from tests.simulation.workloads.schedules import Schedules
from tests.simulation.workloads.workload import retry
from tests.simulation.world import World

WORKLOADS = {each.__name__.lower(): each for each in (Flows, Mailboxes, Deploys, Lines, Schedules, Housekeeping)}
_MIXES = {
    "flows": 25,
    "flows,housekeeping": 4,
    "mailboxes": 19,
    "mailboxes,housekeeping": 6,
    "deploys": 17,
    "deploys,housekeeping": 2,
    "lines": 16,
    "lines,housekeeping": 2,
    "schedules": 6,
    "schedules,housekeeping": 2,
    "mailboxes,deploys,lines": 1,
}
"""How often a seed plays each. Few at a time keep it quick, and make their parts meet more often."""

_PATIENCE = 45
"""Virtual seconds without a new record before a healed world counts as stuck. Quarantine can take 30."""
_MOST_REPAIRS = 12


class Violation(AssertionError):
    def __init__(self, seed, only, violations):
        command = f"python -m tests.simulation {seed} 1 --trace{f' --only {only}' if only else ''}"
        super().__init__(f"seed {seed}: {violations[0]}\nsee it with: {command}")
        self.violations = violations


class Scenario:
    def __init__(self, seed, only=None):
        """`only` names the workloads, with commas, in place of those that the seed would choose."""
        self.seed, self._only, self.world = seed, only, World(seed)
        world, self._random, self._ledger = self.world, self.world.random, self.world.ledger
        [mix] = self._random.choices(list(_MIXES), _MIXES.values())
        self._operator = world.connect("operator")
        self._errands = Errands(world, self._operator)
        self._workloads = world.workloads = [WORKLOADS[name](world, self._errands) for name in (only or mix).split(",")]

    def play(self):
        world = self.world
        with world.installed():
            try:
                world.loop.run_until_complete(self._main())
            except (AssertionError, Stuck) as error:
                self._ledger.violations.append(str(error))
            violations = list(self._ledger.violations)
        if violations:
            raise Violation(self.seed, self._only, violations)

    def story(self):
        """All that happened, in order."""
        lines = [*map(str, self._workloads), str(self.world)]
        for time, who, what in self.world.trace:
            lines.append(f"{time:9.6f} {who} {what if isinstance(what, str) else _told(*what)}")
        return show("\n".join(lines))

    async def _main(self):
        world, random = self.world, self._random
        self._operator.client = Client(self._operator.store, tuning=world.tuning)
        for _ in range(random.randint(1, 3)):
            world.hire()
        await asyncio.sleep(0.01)
        for workload in self._workloads:
            workload.begin()
        await self._harass()
        await self._until(self._is_quiet, random.choice((0, 0.5, 2)))
        world.heal()
        for workload in self._workloads:
            workload.heal()
        await self._settle()
        for workload in self._workloads:
            workload.check()
        for workload in self._workloads:
            await workload.finish(self._until)
        await self._check_leaks()

    async def _harass(self):
        world, random = self.world, self._random
        faults = [world.kill, world.restart, world.freeze, world.block_loop, world.lose_lease, world.cut_off]
        requests = [request for workload in self._workloads for request in workload.requests]
        mischief = [each for each in faults + requests if random.random() < 0.5]
        pace = random.choice((0.02, 0.1, 0.3))
        # Faults that all came before the first claim would find nothing to break.
        await self._until(
            lambda: any(len(each.records) > 2 for each in self._ledger.all_books()), random.choice((0, 1, 1))
        )
        for _ in range(random.randint(0, 8) if mischief else 0):
            await asyncio.sleep(random.uniform(0, pace))
            if (act := random.choice(mischief)) in faults:
                act(random.choice(world.workers))
            else:
                act()

    def _rows(self):
        """A schedule always has a tick to come."""
        return [row for row in self._ledger.rows() if not row.machine.endswith(UNLISTED) or row.status == "blocked"]

    def _is_quiet(self):
        if self._errands.unfinished() or not all(workload.is_done() for workload in self._workloads):
            return False
        return all(row.status in FINAL or _has_failed(row) for row in self._rows())

    async def _until(self, condition, seconds):
        deadline, pause = self.world.loop.now + seconds, 0.05
        while not (met := condition()) and self.world.loop.now < deadline and not self._ledger.violations:
            await asyncio.sleep(pause := min(pause * 1.1, 1))
        assert not self._ledger.violations, "gave up"
        return met

    def _repairs(self):
        """Each run that needs a person, and what that person does."""
        found = []
        for row in self._rows():
            is_quarantined = row.status == "blocked" and QUARANTINED in row.reason
            if is_quarantined or _has_failed(row):
                repair = next(filter(None, [workload.repair_for(row) for workload in self._workloads]), None)
                if repair or is_quarantined:
                    found.append((row, repair or retry))
        return found

    async def _settle(self):
        repairs = Counter()
        while True:
            progress = sum(len(book.records) for book in self._ledger.all_books())
            if not await self._until(lambda: self._is_quiet() or self._repairs(), _PATIENCE):
                unsettled = [(row.id, row.status, row.reason) for row in self._rows() if row.status not in ENDED]
                moved = sum(len(book.records) for book in self._ledger.all_books()) > progress
                assert moved and self.world.loop.now < 3 * _PATIENCE, (
                    f"never settled: {unsettled or self._errands.unfinished()}"
                )
                continue
            if not (stopped := self._repairs()):
                return
            for row, repair in stopped:
                repairs[row.id] += 1
                assert repairs[row.id] <= _MOST_REPAIRS, f"run {row.id} stays {row.status}: {row.reason}"
                errand = self._errands.ask(self._operator, repair, row.id)
                assert await self._until(errand.done, _PATIENCE), f"the repair of run {row.id} hangs"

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
        assert not (left := world.database.tickets()), f"places leaked: {left}"
        for worker in world.workers:
            world.dismiss(worker)
        world.spawn(self._operator, self._operator.client.aclose)
        assert await self._until(lambda: not tasks(), 10), f"tasks leaked: {tasks()}"


def _has_failed(row):
    """For good: it has no mail left to read."""
    return row.status == "failed" and row.due is None and row.owner is None


def _told(operation, records):
    if type(operation) is Send:
        return f"sends {operation.id} {records[0]}"
    released = " and releases it" if getattr(operation, "release", False) else ""
    reason = f" ({operation.reason:.200})" if operation.status == "blocked" else ""
    lines = [f"leaves {operation.id} {operation.status}{reason}{released}"]
    for seq, record in enumerate(records, getattr(operation, "seq", 0) + 1):
        fields = [getattr(record, name) for name in record.__struct_fields__]
        told = " ".join(str(each.type if isinstance(each, r.Failure) else each) for each in fields if each)
        lines.append(f"{seq:16} {type(record).__name__} {told:.200}".replace("\\x1f", "/").replace("\\x1e", "/"))
    return "\n".join(lines)

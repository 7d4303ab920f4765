"""The application's users. Each checks the results that it gets, and tells the ledger what must have happened."""

import asyncio
import contextlib
import itertools
import time

import asyncpg

from asyncflow import Machine, RunCancelled, RunFailed, RunNotFound, StoreError, UsageError
from tests.processes.fleet import flows
from tests.processes.fleet.flows import Order

_OUTAGE = OSError, asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError, asyncpg.InterfaceError


async def insist(call, *args, **options):
    """A read may raise while the server is away. All that is passed here may be repeated."""
    while True:
        with contextlib.suppress(StoreError):
            return await call(*args, **options)
        await asyncio.sleep(0.1)


async def ending(run):
    try:
        return await insist(run.result)
    except (RunCancelled, RunFailed) as error:
        return type(error)


class Users:
    def __init__(self, client, dsn, ledger, chance):
        self._client, self._ledger, self._chance, self._numbers = client, ledger, chance, itertools.count()
        self._dsn, self._is_open = dsn, False

    async def work(self, storm):
        """Until the storm is over, and all that was begun has ended."""

        async def repeat(job):
            while self._is_open:
                await job(f"{job.__name__}-{next(self._numbers)}")

        jobs = [self.order] * 14 + [self.account, self.box, self.survey] * 2
        jobs += self.mailing, self.crawl, self.counter, self.payment, self.shredded_box, self.pause
        self._is_open = True
        async with asyncio.TaskGroup() as users:
            for job in jobs:
                users.create_task(repeat(job))
            await storm
            self._is_open = False

    def _expect(self, of, effects, exactly=True):
        self._ledger.write("expected", of=of, effects=list(effects), exactly=exactly)

    def _start(self, machine, input, id, **options):
        options.setdefault("priority", self._chance.choice([-1, 0, 0, 5]))
        return insist(self._client.start, machine, input, id, labels={"kind": machine.name}, **options)

    async def _retry(self, run, events=None):
        with contextlib.suppress(UsageError):  # a first try went through, and its reply was lost
            await insist(run.retry, events)

    async def _maybe_delete(self, run):
        if self._chance.random() < 0.3:
            with contextlib.suppress(RunNotFound):
                await insist(run.delete)
            with contextlib.suppress(RunNotFound):
                raise AssertionError(f"{await insist(run.describe)} was deleted")
            self._ledger.write("deleted", run=run.id)

    async def order(self, id):
        twist = self._chance.choice(["plain", "plain", "flaky", "screened", "invalid", "cancelled", "forced"])
        order = Order(id, self._chance.randrange(4), twist)
        run = await self._start(flows.orders, order, id, delay=self._chance.choice([None, None, 0.3]))
        await asyncio.sleep(self._chance.uniform(0, 1.5))
        if twist in ("cancelled", "forced"):
            self._ledger.write("stopping", run=id)
            await insist(run.cancel, force=twist == "forced")
            assert await ending(run) is RunCancelled, id
            return await self._maybe_delete(run) if twist == "cancelled" else None
        if twist == "invalid":
            assert await ending(run) is RunFailed, id
            await self._retry(run, {Machine.INPUT: Order(id, order.tenant, "plain")})
        await insist(run.signal, flows.approved, len(id), key="once")
        assert (result := await ending(run)) == ["charged", "packed", len(id)], (id, result)
        self._expect(id, ["open", "charge", "reserve", "notify", "pack", "ship"], exactly=twist != "screened")
        await self._maybe_delete(run)

    async def account(self, name):
        runs = [await self._start(flows.accounts, (name, n), f"{name}-{n}", priority=0) for n in range(12)]
        assert [await ending(run) for run in runs] == list(range(12)), name
        self._expect(name, range(12))

    async def mailing(self, id):
        run = await self._start(flows.mailings, 15, id, priority=self._chance.choice([-1, 0]))
        assert await ending(run) == list(range(15)), id
        self._expect(id, [f"send {n}" for n in range(15)])
        await self._maybe_delete(run)

    async def survey(self, id):
        width = self._chance.choice([5, 30, 150])
        run = await self._start(flows.surveys, width, id)
        if self._chance.random() < 0.2:
            await asyncio.sleep(self._chance.uniform(0, 0.5))
            self._ledger.write("stopping", run=id)
            await insist(run.cancel)
            assert (result := await ending(run)) is RunCancelled or len(result) == width + width // 15, id
            return
        assert await ending(run) == [n * n for n in range(width)] + [-n for n in range(width // 15)], id
        effects = [f"probe {n}" for n in range(width)] + [f"measure {n}" for n in range(7, width, 50)]
        self._expect(id, effects + [f"scan {n}" for n in range(width // 15)])
        await self._maybe_delete(run)
        await asyncio.sleep(0.5)

    async def crawl(self, id):
        run = await self._start(flows.crawls, None, id)
        assert await ending(run) is RunFailed, id
        self._ledger.mark(id).touch()
        await self._retry(run)
        pages = [*range(25), *range(100, 110)]
        assert (result := await ending(run)) == [*pages, 0, 1, 2], (id, result)
        self._expect(id, [f"fetch {page}" for page in pages])
        await self._maybe_delete(run)

    async def counter(self, id):
        run = await self._start(flows.counters, 0, id)
        assert await ending(run) == 120, id
        self._expect(id, range(121))
        await self._maybe_delete(run)
        await asyncio.sleep(1)

    async def payment(self, id):
        """It is started in a transaction of the application's own, after one that is rolled back."""

        async def start(db):
            for count in 99, 8:
                with contextlib.suppress(InterruptedError):
                    async with db.transaction():
                        await self._client.start(flows.payments, count, f"{id}-{count}", connection=db)
                        await asyncio.sleep(0.1)
                        if count == 99:
                            raise InterruptedError

        await self._in_database(start)
        assert await ending(await insist(self._client.get, f"{id}-8")) == sum(range(8)), id
        credited = "select array_agg(n order by n) from credits where starts_with(run, $1)"
        assert await self._in_database(lambda db: db.fetchval(credited, f"{id}-")) == list(range(8)), id

    async def _in_database(self, work):
        while True:
            with contextlib.suppress(*_OUTAGE):
                db = await asyncpg.connect(self._dsn)
                try:
                    return await work(db)
                finally:
                    db.terminate()
            await asyncio.sleep(0.1)

    async def pause(self, _):
        schedule = self._client.schedule("paused")
        await insist(schedule.pause)
        since = time.time()
        assert await ending(await insist(schedule.trigger)) is None
        await asyncio.sleep(self._chance.uniform(0, 2 * flows.TICK))
        self._ledger.write("pause", since=since, until=time.time())
        await insist(schedule.resume)
        await asyncio.sleep(self._chance.uniform(0, 2 * flows.TICK))

    async def _send(self, name, sender, may_ask):
        count = self._chance.randrange(1, 15)
        for n in range(100 * sender, 100 * sender + count):
            options = {"input": name, "key": str(n)}
            if may_ask and self._chance.random() < 0.25:
                assert await insist(self._client.ask, flows.boxes, name, flows.double, n, **options) == 2 * n, name
            else:
                for _ in range(self._chance.choice([1, 1, 2]) if may_ask else 1):
                    await insist(self._client.signal, flows.boxes, name, flows.item, n, **options)
            await asyncio.sleep(self._chance.choice([0, 0, self._chance.uniform(0.08, 0.25)]))
        self._expect(f"{name}/{sender}", range(count))

    async def box(self, name):
        """The reply to its last message shows that all the others have been taken."""
        await asyncio.gather(*[self._send(name, sender, True) for sender in range(self._chance.choice([1, 3]))])
        assert await insist(self._client.ask, flows.boxes, name, flows.double, 900, input=name, key="last") == 1800
        run = await insist(self._client.get, name, flows.boxes)
        assert (await insist(run.read, flows.latest), await ending(run)) == (900, None), name
        await self._maybe_delete(run)

    async def shredded_box(self, name):
        """It is deleted whenever it is idle, which must lose no message."""
        self._ledger.write("forgetful", of=name)
        async with asyncio.TaskGroup() as senders:
            sending = [senders.create_task(self._send(name, sender, False)) for sender in range(2)]
            while not all(each.done() for each in sending):
                with contextlib.suppress(RunNotFound, UsageError, StoreError):
                    await (await self._client.get(name)).delete()
                    self._ledger.write("deleted", run=name)
                await asyncio.sleep(0.03)

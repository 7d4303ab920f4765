"""One process's connection to the shared store, with all that can go wrong on the way there and back."""

import asyncio
import functools

from asyncflow import StoreError
from asyncflow.stores.protocol import Create


def at_once(coroutine):
    """Neither database ever waits."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the store has waited")


class View:
    """The simulation's own look at the store, by the protocol's methods, with no delay or fault."""

    def __init__(self, store):
        self._store = store
        at_once(store.open(None, lambda: None))

    def __getattr__(self, name):
        return lambda *args: at_once(getattr(self._store, name)(*args))

    def row(self, id):
        return next(iter(self.get([id])), None)


class _Unreliable:
    """Any of its target's methods, across the network."""

    def __init__(self, target, across):
        self._target, self._across = target, across

    def __getattr__(self, name):
        return functools.partial(self._across, name, getattr(self._target, name))


class FaultyStore(_Unreliable):
    overlaps = _is_hinted = False
    down_until = silent_until = 0.0

    def __init__(self, world, process):
        super().__init__(world.database.connect(process), self._round_trip)
        self._world, self._process = world, process
        self._lease, self._lease_ends = None, 0.0
        self._epochs = {}
        """What this process has been told that it owns."""

    async def open(self, lease, hint):
        def arrive():
            self._is_hinted = False
            hint()

        def pass_on():
            if self._world.weather.hints and not (self._process.dead or self._is_hinted):
                self._is_hinted = True
                with self._world.loop.inside(self._process):
                    self._world.loop.call_later(self._world.database.hint_seconds, arrive)

        await self._target.open(lease, pass_on)
        self._lease = lease
        self.renew()

    def renew(self):
        self._target.renew()
        if self._lease is not None:
            self._lease_ends = self._world.loop.now + self._lease

    async def close(self):
        self._lease, self._lease_ends = None, 0.0
        await self._target.close()

    def holds_its_lease(self):
        return self._lease_ends >= self._world.loop.now

    def knows_that_it_owns(self, id):
        return self._world.ledger.books[id].grant == (self, self._epochs.get(id))

    async def _travel(self, name):
        """A request on its way in, or a reply on its way out. Either may be late or lost."""
        world = self._world
        weather, random = world.weather, world.random
        if world.over:
            raise asyncio.CancelledError
        if name == "commit" and random.random() < weather.crashes and world.kill(self._process):
            await asyncio.sleep(0)
        if random.random() < weather.stalls:
            await asyncio.sleep(random.uniform(0, 0.4))
        elif weather.latency:
            await asyncio.sleep(random.uniform(0, weather.latency))
        if world.loop.now < self.down_until or random.random() < weather.errors:
            raise StoreError(f"the connection broke during {name}")

    async def _round_trip(self, name, method, *args):
        await self._travel(name)
        answer = await method(*args)
        await self._travel(name)
        return answer

    # What the ledger is told of, as it happens in the store.

    async def _commit(self, operations, now):
        world, told = self._world, {}
        accepted = await self._target.commit(operations, now)
        for operation in [operation for operation, ok in zip(operations, accepted, strict=True) if ok]:
            for each, records in world.ledger.accepted(self, operation, world.wall_time()):
                world.note(self._process.name, (each, records))
            if type(operation) is Create:
                told[operation.id] = operation.epoch
        return accepted, told

    async def _poll(self, poll):
        work = await self._target.poll(poll)
        for row, _ in work.claimed:
            self._world.note(self._process.name, f"claims {row.id}")
            self._world.ledger.granted(row.id, self, row.epoch)
        return work, {row.id: row.epoch for row, _ in work.claimed}

    async def _exchange(self, operations, poll):
        accepted, created = await self._commit(operations, poll.now) if operations else ([], {})
        work, claimed = await self._poll(poll)
        return (accepted, work), created | claimed

    async def _owning(self, name, method, *args):
        answer, epochs = await self._round_trip(name, method, *args)
        self._epochs |= epochs
        return answer

    async def commit(self, operations, now):
        return await self._owning("commit", self._commit, operations, now)

    async def poll(self, poll):
        return await self._owning("poll", self._poll, poll)

    async def exchange(self, operations, poll):
        return await self._owning("commit" if operations else "poll", self._exchange, operations, poll)

    async def seize(self, id, until):
        async def seize():
            if row := await self._target.seize(id, until):
                self._world.note(self._process.name, f"seizes {id}")
                self._world.ledger.granted(id, self, row.epoch)
            return row

        return await self._round_trip("seize", seize)

    async def _remove(self, name, method, *args):
        world = self._world
        if world.ledger.starting():
            raise StoreError(f"the store is too busy to {name}")
        before = world.ledger.rows()
        answer = await method(*args)
        if gone := [row for row in before if not world.view.get([row.id])]:
            world.note(self._process.name, f"{name}s {[row.id for row in gone]}")
            world.ledger.removed(gone, world.wall_time(), world.retention if name == "purge" else None)
        return answer

    async def purge(self, before, limit):
        return await self._round_trip("purge", self._remove, "purge", self._target.purge, before, limit)

    def oversight(self):
        oversight = _Unreliable(real := self._target.oversight(), self._round_trip)
        oversight.delete = functools.partial(self._round_trip, "delete", self._remove, "delete", real.delete)
        return oversight

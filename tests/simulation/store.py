"""One process's connection to the shared store, with all that can go wrong on the way there and back."""

import asyncio

from asyncflow import StoreError
from asyncflow.stores.memory import MemoryStore
from asyncflow.stores.protocol import Create


def _unreliable(name):
    async def call(self, *args):
        await self._travel(name)
        answer = await getattr(MemoryStore, name)(self, *args)
        await self._travel(name)
        return answer

    return call


class FaultyStore(MemoryStore):
    down_until = silent_until = 0.0

    def __init__(self, world, process):
        super().__init__(world.memory)
        self._world, self._process = world, process
        self._epochs = {}
        """What this process has been told that it owns."""

    async def open(self, lease, hint):
        def pass_on():
            if self._world.weather.hints and not self._process.dead:
                with self._world.loop.inside(self._process):
                    self._world.loop.call_soon(hint)

        await super().open(lease, pass_on)

    def holds_its_lease(self):
        return self._world.memory.leases.get(self._worker, 0.0) >= self._world.loop.now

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

    async def commit(self, operations, now):
        await self._travel("commit")
        accepted = await super().commit(operations, now)
        landed = [operation for operation, ok in zip(operations, accepted, strict=True) if ok]
        for operation in landed:
            self._world.note(self._process.name, operation)
            self._world.ledger.accepted(self, operation, self._world.wall_time())
        await self._travel("commit")
        self._epochs |= {each.id: each.epoch for each in landed if type(each) is Create}
        return accepted

    async def poll(self, poll):
        await self._travel("poll")
        work = await super().poll(poll)
        for row, _ in work.claimed:
            self._world.note(self._process.name, f"claims {row.id}")
            self._world.ledger.granted(row.id, self, row.epoch)
        await self._travel("poll")
        self._epochs |= {row.id: row.epoch for row, _ in work.claimed}
        return work

    async def seize(self, id, until):
        await self._travel("seize")
        if row := await super().seize(id, until):
            self._world.note(self._process.name, f"seizes {id}")
            self._world.ledger.granted(id, self, row.epoch)
        await self._travel("seize")
        return row

    get = _unreliable("get")
    read = _unreliable("read")
    checkpoint = _unreliable("checkpoint")
    version = _unreliable("version")

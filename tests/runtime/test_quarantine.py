"""Finding the run that kills its worker, among those that were only there."""

import asyncio
import contextlib
import math

import pytest

from asyncflow import Client, Machine, Runtime
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.testing.mortal import MortalStore
from tests.support import eventually, forever

pytestmark = pytest.mark.usefixtures("no_faults")


class Doomed(MortalStore):
    def die(self):
        self._commits = -math.inf
        self.died.set()


class Plant:
    """One worker at a time, which a run's code can kill."""

    def __init__(self, work):
        self.memory, self.machine, self.deaths, self.inside = Memory(), Machine("m"), 0, set()

        @self.machine.state
        async def main(number: int) -> int:
            self.inside.add(number)
            await work(number)
            return number

    async def start(self, numbers):
        async with Client(MemoryStore(self.memory)) as client:
            for number in numbers:
                await client.start(self.machine, number, id=str(number))

    @contextlib.asynccontextmanager
    async def worker(self):
        self.store, self.inside = Doomed(self.memory, math.inf), set()
        async with Runtime(self.machine, store=self.store, grace=0) as runtime:
            yield runtime
        self.deaths += self.store.died.is_set()

    def with_status(self, status):
        return {int(id) for id, run in self.memory.runs.items() if run.row.status == status}

    async def crash_loop(self, times):
        for _ in range(times):
            async with self.worker():
                await eventually(lambda: self.inside)
                await eventually(lambda: all(run.row.seq > 1 for run in self.memory.runs.values()))
                for _ in range(50):
                    await asyncio.sleep(0)
                self.store.die()


@pytest.mark.parametrize("deaths", [3, 6])
async def test_a_crash_loop_that_no_run_caused_neither_serialises_them_nor_stops_claims(deaths):
    gate = asyncio.Event()
    plant = Plant(lambda number: gate.wait() if number < 100 else asyncio.sleep(0))
    await plant.start(range(100))
    await plant.crash_loop(deaths)
    async with plant.worker() as runtime:
        await eventually(lambda: len(plant.inside) > 5)
        assert max(run.row.crashes for run in plant.memory.runs.values()) == deaths
        assert await runtime.run(plant.machine, 100, id="100") == 100
        gate.set()
        await eventually(lambda: len(plant.with_status("completed")) == 101)
        assert {info.reason async for info in runtime.runs()} == {None}


@pytest.mark.parametrize("guilty", [0, 37])
async def test_only_the_run_that_kills_its_worker_is_blocked(guilty):
    async def work(number):
        await asyncio.sleep(0.01 if number == guilty else 0.03)
        if number == guilty:
            plant.store.die()
            await forever()

    def is_over():
        return len(plant.with_status("completed") | plant.with_status("blocked")) == 40

    plant = Plant(work)
    await plant.start(range(40))
    while not is_over():
        async with plant.worker():
            await eventually(lambda: plant.store.died.is_set() or is_over())
    assert plant.with_status("blocked") == {guilty}
    assert plant.deaths <= 8
    async with plant.worker() as runtime:
        await eventually(lambda: plant.with_status("blocked") == {guilty})
        assert "may be what kills the process" in (await (await runtime.get(str(guilty))).describe()).reason
    assert not plant.store.died.is_set()

"""Three worker processes roll from old code to new and back, under load, with every kind of change at once."""

import asyncio
import collections
import contextlib
import itertools
import json
import random
import re

import pytest

from asyncflow import Client
from tests.cli.terminal import Terminal
from tests.postgres.releases import CHANGES, SIGNALS, signal_for
from tests.support import eventually

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])
PATIENCE = 60


async def test_every_row_of_the_manuals_table_is_rolled(pytestconfig):
    page = (pytestconfig.rootpath / "docs/deploys.md").read_text()
    table = re.search(r"^\| Change \|.*\n.*\n((?:\|.*\n)+)", page, re.M)[1]
    covered = {change.row for change in CHANGES.values()}
    beginnings = [[each for each in covered if row.startswith(f"| {each}")] or [row] for row in table.splitlines()]
    assert sorted(itertools.chain(*beginnings)) == sorted(covered)


class Fleet:
    def __init__(self, terminal, url):
        self._terminal, self._url = terminal, url
        self.hired = []

    def _arguments(self, command, release):
        return command, f"tests.postgres.releases:{release}", "--store", self._url

    async def hire(self, release, *options):
        self.hired.append(worker := self._terminal.spawn(*self._arguments("worker", release), *options))
        await asyncio.to_thread(worker.says, "serving")
        return worker

    async def retire(self, worker):
        assert await asyncio.to_thread(worker.stop) == 0

    async def check(self, release):
        done = await asyncio.to_thread(self._terminal, *self._arguments("check", release), "--json", code=1)
        return {misfit["id"] for misfit in json.loads(done.stdout)}


class Customers:
    """Each run is sent its numbers in order, and each only once the last has been acknowledged."""

    def __init__(self, client):
        self._client, self._chance = client, random.Random(13)
        self.runs, self.sent = {}, collections.Counter()

    async def start(self, name, label):
        run = self.runs[f"{name}/{label}"] = await self._client.start(name, id=f"{name}/{label}")
        return run

    async def signal(self, run):
        await run.signal(*signal_for(run.id.partition("/")[0], self.sent[run.id]))
        self.sent[run.id] += 1

    async def _visit(self, name, label):
        run = await self.start(name, label)
        for _ in range(SIGNALS):
            await asyncio.sleep(self._chance.uniform(0, 1.2))
            await self.signal(run)

    @contextlib.asynccontextmanager
    async def coming_steadily(self):
        async def come():
            for label, name in enumerate(itertools.cycle(CHANGES)):
                group.create_task(self._visit(name, label))
                await asyncio.sleep(0.03)

        async with asyncio.TaskGroup() as group:
            coming = group.create_task(come())
            yield
            coming.cancel()

    async def linger(self, label):
        """A run of each machine that takes one signal, and then is left alone for the whole of a roll."""
        runs = [await self.start(name, label) for name in CHANGES]
        for run in runs:
            await self.signal(run)
        await asyncio.gather(*(settle(run) for run in runs))
        return runs


async def settle(run):
    """Gives its status once it is blocked, or waits for a number."""

    async def settled():
        await run.until_waiting()
        now = await run.describe()
        return (now.status == "blocked" or (now.status == "waiting" and "'number'" in now.reason)) and now.status

    return await eventually(settled, PATIENCE)


async def test_no_effect_is_doubled_and_no_signal_lost_and_check_named_the_runs_that_block(url, tmp_path, pytestconfig):
    async def none_is_blocked():
        return not [info async for info in client.runs(status="blocked")]

    async def roll(workers, here, there, blocks):
        lingering = await customers.linger(here)
        named = await fleet.check(there) & {run.id for run in lingering}
        assert named == {f"{name}/{here}" for name, change in CHANGES.items() if blocks(change)}
        for place, leaving in enumerate(workers):
            workers[place] = await fleet.hire(there)
            await eventually(none_is_blocked, PATIENCE)  # both releases are open
            await fleet.retire(leaving)
        for run in lingering:
            await customers.signal(run)
        assert {run.id for run in lingering if await settle(run) == "blocked"} == named
        sweeper = await fleet.hire(here, "--leftovers")
        await eventually(none_is_blocked, PATIENCE)
        for run in lingering:
            await customers.signal(run)
        await asyncio.gather(*(run.result() for run in lingering))
        return sweeper, named

    with Terminal(tmp_path) as terminal:
        terminal.options["env"] |= {"PYTHONPATH": str(pytestconfig.rootpath), "LEDGER": str(tmp_path / "ledger")}
        fleet = Fleet(terminal, url)
        workers = await asyncio.gather(*(fleet.hire("old") for _ in range(3)))
        async with Client(url) as client:
            customers = Customers(client)
            async with customers.coming_steadily():
                first_sweeper, _ = await roll(workers, "old", "new", lambda change: change.blocks_forwards)
                await fleet.retire(first_sweeper)
                sweeper, named = await roll(workers, "new", "old", lambda change: change.blocks_backwards)
            results = {id: await run.result() for id, run in customers.runs.items()}
        await asyncio.gather(*map(fleet.retire, [*workers, sweeper]))

    assert results == {id: list(range(SIGNALS)) for id in customers.runs}
    ledger = [json.loads(line) for line in (tmp_path / "ledger").read_text().splitlines()]
    effects = collections.Counter((id, what) for id, what, _, _ in ledger)
    assert [effect for effect, times in effects.items() if times > 1] == []
    assert len({key for _, _, key, _ in ledger}) == len(ledger)
    owed = itertools.product(customers.runs, ["charge", "ship", *(f"heard {n}" for n in range(SIGNALS))])
    assert [effect for effect in owed if effect not in effects] == []
    assert {pid for *_, pid in ledger} == {worker.pid for worker in fleet.hired}
    assert {id for id, _, _, pid in ledger if pid == sweeper.pid and id.endswith("/new")} == named
    assert not any("Traceback" in worker.output() for worker in fleet.hired)

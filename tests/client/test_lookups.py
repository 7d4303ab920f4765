"""Concurrent look-ups share queries, and each still gets its own answer."""

import asyncio

import pytest

from asyncflow import Client, RunNotFound, StoreError
from asyncflow.stores.sqlite import SqliteStore


class Counting(SqliteStore):
    queries = 0
    failing = ()

    async def get(self, ids):
        self.queries += 1
        if self.queries in self.failing:
            raise StoreError("the disk has gone")
        return await super().get(ids)


@pytest.fixture
async def opened(tmp_path):
    async with Client(store := Counting(tmp_path / "store.db")) as client:
        await asyncio.gather(*[client.start(f"machine {n}", id=str(n)) for n in range(50)])
        yield client, store


async def test_a_crowd_shares_a_query_and_each_gets_its_own_run(opened):
    client, store = opened
    connection = await client.connection()
    *rows, missing = await asyncio.gather(*[connection.row(str(n)) for n in range(51)], return_exceptions=True)
    assert [row.machine for row in rows] == [f"machine {n}" for n in range(50)]
    assert isinstance(missing, RunNotFound) and store.queries == 2


@pytest.mark.parametrize("quitter", [0, 1])
async def test_one_that_is_cancelled_takes_no_other_with_it(opened, quitter):
    tasks = [asyncio.create_task(opened[0].get(str(n))) for n in range(3)]
    await asyncio.sleep(0)
    tasks.pop(quitter).cancel()
    assert [run.id for run in await asyncio.gather(*tasks)] == [str(1 - quitter), "2"]


async def test_a_failed_query_fails_those_that_shared_it_and_no_later_one(opened):
    client, store = opened
    store.failing = (2,)
    first, *rest = await asyncio.gather(*[client.get(str(n)) for n in range(3)], return_exceptions=True)
    assert first.id == "0" and [type(each) for each in rest] == [StoreError] * 2
    assert (await client.get("1")).id == "1"

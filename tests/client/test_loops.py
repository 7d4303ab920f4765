"""A client or a runtime belongs to one event loop while it is open."""

import asyncio

import pytest

from asyncflow import Client, Machine, Runtime, StoreError, UsageError
from asyncflow.stores.memory import Memory, MemoryStore

echo = Machine("echo")
echo.state(lambda value: value, name="echo")


async def elsewhere(work):
    return await asyncio.to_thread(asyncio.run, asyncio.wait_for(work, 5))


class SlowToOpen(MemoryStore):
    def __init__(self):
        super().__init__(Memory())
        self.opening, self.may_open = asyncio.Event(), asyncio.Event()

    async def open(self, *args):
        self.opening.set()
        await self.may_open.wait()
        await super().open(*args)


@pytest.mark.parametrize("make", [lambda: Client("memory://"), lambda: Runtime(echo, store="memory://")])
async def test_another_loop_is_refused(make):
    async with make() as client:
        run = await client.start(echo, 1, id="a")
        for use in (lambda: client.start(echo, 2), lambda: client.get("a"), run.result, run.cancel, client.aclose):
            with pytest.raises(UsageError, match="another event loop"):
                await elsewhere(use())
        assert [each.id async for each in client.runs()] == ["a"]


async def test_another_loop_can_neither_join_the_opening_nor_close():
    client = Client(store := SlowToOpen())
    first = asyncio.gather(client.start("echo", id="a"), client.start("echo", id="b"))
    await store.opening.wait()
    with pytest.raises(UsageError, match="another event loop"):
        await elsewhere(client.start("echo"))
    store.may_open.set()
    assert [run.id for run in await first] == ["a", "b"]
    with pytest.raises(UsageError, match="another event loop"):
        await elsewhere(client.aclose())
    await client.aclose()


async def test_a_client_that_is_closed_or_failed_to_open_can_move_to_another_loop(tmp_path):
    (folder := tmp_path / "folder").touch()
    client = Client(f"sqlite:///{folder}/runs.db")

    async def use(id):
        async with client:
            return (await client.start("echo", id=id)).id

    with pytest.raises(StoreError):
        await use("a")
    folder.unlink()
    folder.mkdir()
    assert (await elsewhere(use("b")), await use("c")) == ("b", "c")

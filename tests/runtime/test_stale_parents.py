"""A worker that has lost a run starts no child for it, however late its commit arrives."""

import asyncio

import pytest

from asyncflow import Client, Machine, child, current, fork
from asyncflow.stores.protocol import Create
from tests.support import eventually
from tests.support.tapped import Tapped

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


@pytest.mark.parametrize("has_landed", [False, True], ids=["late", "unanswered"])
@pytest.mark.parametrize("how", ["child", "fork"])
async def test_a_stale_parent_does_not_bring_back_a_child_that_was_deleted(start, store, how, has_landed):
    parent, other, keys = Machine("parent"), Machine("other"), []
    is_held, let_go, is_through = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def work(_: int) -> None:
        keys.append(current().idempotency_key)

    other.state(work)
    far = parent.task(work, task_list="far")

    @parent.state
    async def main() -> None:
        await (child(other, 1) if how == "child" else fork(far, [1]))

    async def commit(operations, real):
        if is_held.is_set() or not any(isinstance(op, Create) and op.watcher for op in operations):
            return await real()
        if has_landed:
            await real()
        is_held.set()
        await let_go.wait()
        try:
            return await real()
        finally:
            is_through.set()

    stale = await start(parent, store=Tapped(store(), commit=commit))
    await stale.start(parent, id="parent")
    await is_held.wait()
    async with Client(store()) as client:
        await (await client.connection()).store.seize("parent", 0)
        await start(parent, other)
        await (run := await client.get("parent")).result()
        await run.delete()
        let_go.set()
        await is_through.wait()
        worker = await stale.connection()
        await eventually(lambda: not worker.holds("parent"))
        await client.run(other, 2)  # whatever was brought back is ahead of this
        assert (len(keys), await client.count()) == (2, 1)

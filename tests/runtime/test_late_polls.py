"""A poll that its worker has given up on may still reach the store, as when a network heals."""

import asyncio

import pytest

from asyncflow import Client, Machine, StoreError
from asyncflow.tuning import Tuning
from tests.support.tapped import Tapped

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


async def test_what_a_late_poll_claims_is_not_stranded(start, store):
    m, on_the_way, has_recovered, turn = Machine("m"), [], asyncio.Event(), asyncio.Lock()

    @m.state
    async def main() -> str:
        return "done"

    async def poll(request, real):
        if not on_the_way:
            on_the_way.append(real)
            raise StoreError("it did not answer in time")
        async with turn:
            work = await real()
        if request.holding is not None:
            has_recovered.set()
        return work

    await start(m, store=Tapped(store(), poll=poll), tuning=Tuning(tick=0.005))
    await has_recovered.wait()
    await asyncio.sleep(0.02)  # for it to have made all the polls that its error calls for
    async with Client(store()) as client:
        async with turn:
            run = await client.start(m)
            assert len((await on_the_way[0]()).claimed) == 1
        assert await run.result() == "done"

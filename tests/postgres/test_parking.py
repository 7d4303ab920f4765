import asyncio

from asyncflow import Machine, Runtime, current, wait


async def test_a_state_that_has_read_the_store_is_not_kept_in_memory_by_the_stores_timer(postgres, monkeypatch):
    monkeypatch.setattr("asyncflow.stores.postgres.pool._WATCH_SECONDS", 3600)
    machine, parked = Machine("m"), asyncio.Event()

    @machine.state
    async def look() -> None:
        await current().client.get(current().run_id)
        try:
            await wait("never")
        finally:
            parked.set()

    async with Runtime(machine, store=postgres.url(), park_after=0, grace=0) as runtime:
        await runtime.start(machine)
        await asyncio.wait_for(parked.wait(), 4)

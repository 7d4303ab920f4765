"""`current().client` reaches other runs from a task."""

from asyncflow import Event, Machine, current, wait

number = Event("number", int)


async def test_a_task_starts_and_signals_another_run_and_cannot_close_the_runtime(start):
    sender, receiver = Machine("sender"), Machine[int, int]("receiver")

    @receiver.state
    async def add(base: int) -> int:
        return base + await wait(number)

    @sender.state
    async def send() -> str:
        async with current().client as client:
            run = await client.start("receiver", 1, id=current().idempotency_key)
        await run.signal(number, 2, key=current().idempotency_key)
        return run.id

    runtime = await start(sender, receiver)
    assert await (await runtime.get(await runtime.run(sender))).result() == 3

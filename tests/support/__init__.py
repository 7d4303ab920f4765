"""What the tests share."""

import asyncio
import inspect
import time


async def eventually(predicate, seconds=20):
    """Wait for a condition that nothing announces, and give its value."""
    deadline, pause = time.monotonic() + seconds, 0.0
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(pause)
        pause = min(pause + 0.001, 0.02)


async def reaches(run, status):
    async def described():
        description = await run.describe()
        return description if description.status == status else None

    return await eventually(described)


async def kinds(run):
    return [(event.kind, event.state) async for event in run.history()]


async def forever():
    await asyncio.Event().wait()

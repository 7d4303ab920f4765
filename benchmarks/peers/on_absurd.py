"""Absurd: each caller works the task that it spawned, on a queue of its own, and so never waits for a poll."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterator, Awaitable

from absurd_sdk import AsyncAbsurd, AsyncTaskContext

from benchmarks.peers.workloads import Engine

MOST_CONNECTIONS = 20


def step(context: AsyncTaskContext, number: int) -> Awaitable[int]:
    async def echo() -> int:
        return number

    return context.step(str(number), echo)


async def fanout(width: int, context: AsyncTaskContext) -> int:
    return sum(await asyncio.gather(*[step(context, number) for number in range(width)]))


async def chain(length: int, context: AsyncTaskContext) -> int:
    reached = 0
    while reached < length:
        reached = await step(context, reached + 1)
    return reached


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    free: asyncio.Queue[AsyncAbsurd] = asyncio.Queue()

    async def run(name: str, size: int) -> int:
        worker = await free.get()
        spawned = await worker.spawn(name, size)
        await worker.work_batch()
        snapshot = await worker.fetch_task_result(spawned["task_id"])
        free.put_nowait(worker)
        return snapshot.result

    async with contextlib.AsyncExitStack() as stack:
        for _ in range(min(callers, MOST_CONNECTIONS)):
            worker = AsyncAbsurd(address, queue_name=f"q{uuid.uuid4().hex[:12]}")
            stack.push_async_callback(worker.close)
            await worker.create_queue()
            for task in (fanout, chain):
                worker.register_task(task.__name__)(task)
            free.put_nowait(worker)
        yield Engine(functools.partial(run, "fanout"), functools.partial(run, "chain"))

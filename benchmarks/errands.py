"""Four things whose time goes in round trips, once the database is far away."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from asyncflow import Client, Machine, Runtime, child, wait
from asyncflow.tuning import DEFAULT, Tuning
from benchmarks.harness.gauges import check

Span = tuple[float, float]
"""Two moments of `time.monotonic()`."""

MOST_TRIPS = {"run": 6, "child": 4, "task": 7, "signal": 3}
MEANINGS = {
    "run": "`Client.run` of a machine of one state",
    "child": "a child run",
    "task": "a call on another worker's task list",
    "signal": "from a client's `signal()` to the waiting state's next line",
}

echo = Machine[int, int]("echo")
caller = Machine[tuple[str, float], Span]("caller")
listener = Machine[None, float]("listener")


@echo.state
async def give_back(number: int) -> int:
    return number


@caller.task(task_list="far")
async def far(number: int) -> int:
    return number


@caller.state
async def call(errand: tuple[str, float]) -> Span:
    kind, pause = errand
    await asyncio.sleep(pause)
    began = time.monotonic()
    check(await (child(echo, 7) if kind == "child" else far(7)), 7)
    return began, time.monotonic()


@listener.state
async def listen() -> float:
    await wait("go")
    return time.monotonic()


@contextlib.asynccontextmanager
async def errands(
    store: str, pause: float, tuning: Tuning = DEFAULT
) -> AsyncIterator[Callable[[str], Awaitable[Span]]]:
    """A client and two workers that share only the store. Each errand begins after a `pause`, for them to fall idle."""
    async with contextlib.AsyncExitStack() as stack:
        client, *_ = await asyncio.gather(
            stack.enter_async_context(Client(store, tuning=tuning)),
            stack.enter_async_context(
                Runtime(echo, caller, listener, store=store, task_lists=["default"], tuning=tuning)
            ),
            stack.enter_async_context(Runtime(caller, store=store, task_lists=["far"], tuning=tuning)),
        )

        async def go_on(kind: str) -> Span:
            if kind in ("child", "task"):
                return await client.run(caller, (kind, pause))
            if kind == "signal":
                await (run := await client.start(listener)).until_waiting()
            await asyncio.sleep(pause)
            began = time.monotonic()
            if kind == "signal":
                await run.signal("go")
                await asyncio.sleep(pause)
                return began, await run.result()
            check(await client.run(echo, 7), 7)
            return began, time.monotonic()

        yield go_on

"""Three processes race messages at a debouncer that ends when idle, while its workers are killed."""

import asyncio
import contextlib
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from asyncflow import Client, Event, Machine, Runtime, WaitTimeout, wait

SENDERS = 3
_WORKERS = 2
_IDLE = 0.004
_BATCH = 100

debouncer = Machine[None, list[tuple[int, int]]]("debouncer")
note = Event[tuple[int, int]]("note", tuple[int, int])


@debouncer.task
async def handle(batch: list[tuple[int, int]]) -> list[tuple[int, int]]:
    await asyncio.sleep(_IDLE / 4)
    return batch


@debouncer.state
async def gather() -> list[tuple[int, int]]:
    batch = [await wait(note)]
    with contextlib.suppress(WaitTimeout):
        while len(batch) < _BATCH:
            batch.append(await wait(note, timeout=_IDLE))
    return await handle(batch)


class Outcome(NamedTuple):
    handled: list[list[int]]
    """Each sender's numbers, in the order of the runs' results."""
    runs: int
    kills: int
    seconds: float


async def _work(store: str) -> None:
    async with Runtime(debouncer, store=store, lease=0.5) as runtime:
        print("open", flush=True)
        await runtime.serve()


async def _send(store: str, sender: int, count: int, seed: int) -> None:
    chance = random.Random(f"{seed} {sender}")
    async with Client(store) as client:
        for number in range(count):
            key = f"{sender} {number}" if chance.random() < 0.5 else None
            for _ in range(2 if key and chance.random() < 0.1 else 1):
                await client.signal(debouncer, "box", note, (sender, number), key=key)
            if chance.random() < 0.3:
                await asyncio.sleep(chance.uniform(0, 8 * _IDLE))


async def _spawn(stack: contextlib.AsyncExitStack, *arguments: object) -> asyncio.subprocess.Process:
    async def end() -> None:
        if process.returncode is None:
            process.kill()
        await process.communicate()

    command = [sys.executable, "-m", "tests.processes.racing", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    stack.push_async_callback(end)
    return process


async def race(store: str, each: int, seed: int, lifetime: float) -> Outcome:
    """Each sender sends `each` messages. A worker is killed up to `lifetime` seconds after the last one opened."""
    chance, kills = random.Random(seed), 0
    async with Client(store) as client, contextlib.AsyncExitStack() as stack:

        async def worker() -> asyncio.subprocess.Process:
            process = await _spawn(stack, store)
            assert process.stdout is not None and await process.stdout.readline()
            return process

        workers = list(await asyncio.gather(*[worker() for _ in range(_WORKERS)]))
        began = time.monotonic()
        senders = [await _spawn(stack, store, sender, each, seed) for sender in range(SENDERS)]
        while not await anext(client.runs(), None) and senders[0].returncode is None:
            await asyncio.sleep(0.01)
        while not kills or any(sender.returncode is None for sender in senders):
            await asyncio.sleep(chance.uniform(0, lifetime))
            workers.pop(chance.randrange(_WORKERS)).kill()
            workers.append(await worker())
            kills += 1
        assert [sender.returncode for sender in senders] == [0] * SENDERS
        while (await anext(client.runs())).status != "completed":
            await (await client.get("box")).result()
        seconds, runs = time.monotonic() - began, [info.id async for info in client.runs()]
        handled: list[list[int]] = [[] for _ in senders]
        for id in reversed(runs):
            for sender, number in await (await client.get(id, debouncer)).result():
                handled[sender].append(number)
    return Outcome(handled, len(runs), kills, seconds)


if __name__ == "__main__":
    url, *numbers = sys.argv[1:]
    role: Any = _send if numbers else _work
    asyncio.run(role(url, *map(int, numbers)))

"""A worker process for the tests here: `python -m tests.processes.worker STORE FOLDER [OPTIONS AS JSON]`."""

import asyncio
import json
import os
import signal
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from asyncflow import Event, Machine, Runtime, current, fork, resource, sleep, wait


def effect(text):
    with (resource(Path) / "effects").open("a") as file:
        file.write(text + "\n")


wide, small = Machine("wide"), Machine("small")


@wide.task
async def step(n: int) -> int:
    effect(f"{current().state} {current().idempotency_key}")
    await asyncio.sleep(0.002 * (n % 5))
    return n + 1


@wide.task
async def branch(n: int) -> int:
    return await step(await step(await step(n)))


@wide.state
async def spread(width: int) -> list[int]:
    return await fork(branch, range(width), limit=16)


@small.task
async def act(how: str) -> str:
    effect(f"{current().run_id} {current().attempt}")
    mended = (resource(Path) / "mended").exists()
    if how == "poison" and not mended:
        await asyncio.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "block":
        time.sleep(2)
    if how == "jump":
        real = time.time
        for offset in 86400, -86400, 0:
            time.time = lambda offset=offset: real() + offset
            await asyncio.sleep(0.4)
    await asyncio.sleep({"slow": 0.2, "brief": 0.5, "long": 0 if mended else 600}.get(how, 0))
    return how


@small.state
async def main(how: str) -> str:
    result = await act(how)
    if how == "jump":
        await sleep(0.05)
    return result


desk = Machine("desk")


@dataclass
class Ticket:
    id: uuid.UUID = field(default_factory=uuid.uuid4)


@desk.state
async def handle(ticket: Ticket) -> None:
    """It dies the moment that it has first used a ticket: its input, and then one that is signalled."""
    for name in "input", "signal":
        if name == "signal":
            ticket = await wait(Event("opened", Ticket))
        effect(f"{name} {ticket.id}")
        if (resource(Path) / "effects").read_text().count(name) == 1:
            os.kill(os.getpid(), signal.SIGKILL)


async def serve(store, folder, options="{}"):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with Runtime(wide, small, desk, store=store, resources={Path: Path(folder)}, **json.loads(options)):
        print("ready", flush=True)
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

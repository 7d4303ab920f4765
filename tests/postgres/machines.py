"""Machines for these tests. Run as a module, this is a worker process that hosts them."""

import asyncio
import os
import sys
from pathlib import Path

from asyncflow import Event, Machine, Runtime, fork, wait

number = Event("number", int)

echo = Machine("echo")
gated = Machine("gated")
busy = Machine("busy")


@echo.state
async def hear(base: int) -> int:
    return base + await wait(number)


@gated.task
async def pass_gate(folder: str) -> int:
    """Shows which process is here, and waits until that process, or every one, is let through."""
    Path(folder, f"at-{os.getpid()}").touch()
    while not (Path(folder, f"open-{os.getpid()}").exists() or Path(folder, "open").exists()):
        await asyncio.sleep(0.05)
    Path(folder, f"past-{os.getpid()}").touch()
    return os.getpid()


@gated.state
async def go_through(folder: str) -> int:
    return await pass_gate(folder)


@busy.task
async def double(n: int) -> int:
    await asyncio.sleep(0.02)
    return 2 * n


@busy.state
async def work(n: int) -> int:
    total = sum(await fork(double, [await double(n), 1]))
    return total + await wait(number)


async def serve(url, lease):
    async with Runtime(echo, gated, busy, store=url, lease=float(lease), park_after=0.3, grace=0):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

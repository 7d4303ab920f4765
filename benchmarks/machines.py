"""Machines that several suites run, and the timing of one run."""

import asyncio
import pkgutil
from collections.abc import AsyncIterator
from typing import Any

from asyncflow import Client, Machine, Runtime, fork, wait
from benchmarks.harness.gauges import Stopwatch, Tally, Timing, check, for_each

fanout = Machine[int, int]("fanout")
chain = Machine[int, int]("chain")
listener = Machine[None, int]("listener")
gated = Machine[int, int]("gated")

listening, prepared, passed = Tally(), Tally(), Tally()


@fanout.task
async def leaf(number: int) -> int:
    return number


@fanout.state
async def spread(width: int) -> int:
    return sum(await fork(leaf, range(width)))


@chain.task
async def step(number: int) -> int:
    return number + 1


@chain.state
async def climb(length: int) -> int:
    reached = 0
    for _ in range(length):
        reached = await step(reached)
    return reached


@listener.state
async def listen() -> int:
    listening.add()
    return await wait("go")


@gated.task
async def prepare(number: int) -> int:
    prepared.add()
    return number


@gated.task
async def gate(number: int) -> int:
    passed.add()
    return number


@gated.state
async def go_through(number: int) -> int:
    return await gate(await prepare(number))


async def shut_gate(number: int) -> int:
    """Takes the place of `gate` in a process that is to die there."""
    passed.add()
    return await asyncio.Future()


async def start_numbered(client: Client, machine: Machine[int, int], count: int, prefix: str = "") -> None:
    await for_each(range(count), lambda number: client.start(machine, number, id=f"{prefix}{number}"))


async def check_numbered(client: Client, count: int, prefix: str = "") -> None:
    """Each run must give its own number."""

    async def check_one(number: int) -> None:
        check(await (await client.get(f"{prefix}{number}")).result(), number)

    await for_each(range(count), check_one)


async def stall(store: str, count: int, lease: float = 15.0) -> AsyncIterator[None]:
    """Yields once `count` runs have one step committed and are inside the next, and keeps them there."""
    async with Runtime(gated, store=store, concurrency=count, lease=lease, overrides={gate: shut_gate}) as runtime:
        await start_numbered(runtime, gated, count)
        await passed.reach(count)
        yield
        await asyncio.Future()


async def drain(store: str, count: int, steps_to_prepare: int, prefix: str = "") -> Timing:
    """From opening a runtime until the `gated` runs in the store have all reached their last step."""
    runtime = Runtime(gated, store=store)
    with Stopwatch() as watch:
        await runtime.__aenter__()
        await passed.reach(count)
    try:
        await check_numbered(runtime, count, prefix)
    finally:
        await runtime.aclose()
    check(prepared.count, steps_to_prepare, "the number of first steps executed")
    return watch.timing


async def time_run(runtime: Runtime, machine: Machine[Any, Any], input: object, expected: object) -> Timing:
    with Stopwatch() as watch:
        result = await runtime.run(machine, input)
    check(result, expected)
    return watch.timing


async def one_run(store: str, names: list[str], size: int, expected: int) -> Timing:
    """Time the first of the machines, named as `module:name`, after a tiny run of it to warm up."""
    machines = [pkgutil.resolve_name(name) for name in names]
    async with Runtime(*machines, store=store) as runtime:
        await runtime.run(machines[0], 2)
        return await time_run(runtime, machines[0], size, expected)

"""Talking to a run: how soon it answers, what reading it costs, and a mailbox under a race."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator

from asyncflow import Client, Event, Machine, Request, Runtime, again, fork, publish, wait
from benchmarks.harness.bench import Bench
from benchmarks.harness.gauges import check
from benchmarks.harness.probe import Probe, measure
from benchmarks.harness.report import Figure, Goal, Table
from tests.processes.racing import SENDERS, race

counter = Machine[int, None]("counter")
veteran = Machine[int, None]("veteran")
add, total = Request("add", int, int), Event("total", int)


@counter.state
async def count(so_far: int) -> None:
    asked = await wait(add)
    await asked.reply(so_far + asked.value)
    return again(so_far + asked.value)


@veteran.task
async def step(number: int) -> None:
    pass


@veteran.state
async def toil(steps: int) -> None:
    publish(total, steps)
    await fork(step, range(steps))


async def _asks(client: Client, asks: int) -> list[float]:
    run, delays = await client.start(counter, 0), []
    for number in range(asks):
        await asyncio.sleep(0.005)  # each finds the run at rest, as a person's request would
        began = time.perf_counter()
        answer = await run.ask(add, 1)
        delays.append(1000 * (time.perf_counter() - began))
        check(answer, number + 1)
    return delays


async def ask_here(store: str, asks: int) -> list[float]:
    async with Runtime(counter, store=store) as runtime:
        return await _asks(runtime, asks)


async def ask_from_afar(store: str, asks: int) -> list[float]:
    async with Client(store) as client:
        return await _asks(client, asks)


async def serve(store: str) -> AsyncIterator[None]:
    async with Runtime(counter, store=store) as runtime:
        yield
        await runtime.serve()


async def reads(store: str, steps: int, times: int) -> list[float]:
    async with Runtime(veteran, store=store) as runtime:
        await runtime.run(veteran, steps, id="veteran")
    async with Client(store) as client:
        run, delays = await client.get("veteran"), []
        for _ in range(times):
            began = time.perf_counter()
            value = await run.read(total)
            delays.append(1000 * (time.perf_counter() - began))
            check(value, steps)
    return delays


async def raced(store: str, each: int) -> tuple[int, int, float]:
    outcome = await race(store, each, seed=0, lifetime=1.0)
    check(outcome.handled == [list(range(each))] * SENDERS, True, "whether each was handled once, and in order")
    return outcome.runs, outcome.kills, outcome.seconds


def asking(bench: Bench) -> Iterator[Table]:
    asks, store = bench.size(500, 5), bench.store()
    with Probe(serve, store) as worker:
        worker.answer()
        afar = measure(ask_from_afar, store, asks)
    yield Table(
        f"From `ask()` to its reply, median of {asks}, on {bench.store_name}",
        [
            Figure.median("in the worker's process", bench.once(ask_here, asks), "ms", Goal("under", 3)),
            Figure.median("from another process", afar, "ms", Goal("under", 8)),
        ],
    )


def reading(bench: Bench) -> Iterator[Table]:
    times = bench.size(1000, 5)
    figures = [
        Figure.median(f"after {steps:,} steps", bench.once(reads, steps, times), "ms", Goal("under", 1))
        for steps in (10, bench.size(100_000, 100))
    ]
    yield Table(f"`read()` with no worker, median of {times}, on {bench.store_name}", figures)


def racing(bench: Bench) -> Iterator[Table]:
    each = bench.size(3334, 10)
    runs, kills, seconds = bench.once(raced, each)
    yield Table(
        f"{SENDERS * each:,} messages from {SENDERS} processes to a debouncer whose workers are killed, "
        f"each handled once and in order, on {bench.store_name}",
        [
            Figure("runs of the id", runs, "runs"),
            Figure("workers killed", kills, "kills"),
            Figure("took", seconds, "s"),
        ],
    )


CASES = [asking, reading, racing]

"""Costs that must follow the job, each at a size and at ten times that size. Those in virtual time use no database."""

import asyncio
import contextlib
import random
import sqlite3
import time
import tracemalloc
from collections.abc import Iterator
from typing import NamedTuple

from asyncflow import Machine, Runtime, Schedule, TaskFailed, again, child, emit, fork, sleep, wait
from asyncflow.testing import VirtualClock
from benchmarks.harness.bench import Bench
from benchmarks.harness.gauges import Tally, check, for_each, peak_megabytes, sum_below
from benchmarks.harness.probe import Target, measure
from benchmarks.harness.report import Figure, Goal, Table, number
from benchmarks.machines import listener

poller, throttled = Machine[int, int]("poller"), Machine[int, int]("throttled")
parent, gatherer = Machine[int, int]("parent"), Machine[int, int]("gatherer")
pricing, consumer = Machine[int, int]("pricing"), Machine[int, float]("consumer")
device = Machine[int, None]("device")

returned, entered = Tally(), Tally()
gates: list[asyncio.Event] = []


def noise(size: int, seed: int) -> str:
    return random.Random(seed).randbytes(size // 2).hex()


@poller.task
async def look(round: int) -> int:
    return round


@poller.state
async def poll(rounds: int) -> int:
    total = 0
    for round in range(rounds):
        total += await look(round)
        await sleep(60)
    return total


@throttled.task
async def send(item: int) -> int:
    await sleep(60)
    return item


@throttled.state
async def drip(count: int) -> int:
    return sum(await fork(send, iter(range(count)), limit=10))


async def in_virtual_time(name: str, size: int) -> float:
    machine = {each.name: each for each in (poller, throttled)}[name]
    async with Runtime(machine, store="memory://", clock=VirtualClock()) as runtime:
        used = time.process_time()
        check(await runtime.run(machine, size), sum_below(size))
        return time.process_time() - used


async def polling(_: str, rounds: int) -> float:
    return await in_virtual_time(poller.name, rounds)


async def throttling(_: str, count: int) -> float:
    return await in_virtual_time(throttled.name, count)


@parent.task
async def adopt(item: int) -> int:
    result = await child(listener, id=f"child-{item}")
    returned.add()
    return result


@parent.state
async def raise_all(count: int) -> int:
    return sum(await fork(adopt, range(count)))


async def one_child_ends(store: str, count: int) -> float:
    async with Runtime(parent, listener, store=store) as runtime:
        await (await runtime.start(parent, count)).until_waiting()
    async with Runtime(parent, listener, store=store, grace=0) as runtime:
        used = time.process_time()
        await (await runtime.get(f"child-{count - 1}")).signal("go", 1)
        await returned.reach(1)
        return time.process_time() - used


@gatherer.task
async def summarise(item: int, document: str) -> int:
    entered.add()
    await gates[item].wait()
    return item


@gatherer.state
async def summarise_all(count: int) -> int:
    results = await asyncio.gather(*[summarise(item, noise(10_000, item)) for item in range(count)])
    await wait("go")
    return sum(results)


async def replaying(store: str, count: int) -> float:
    gates[:] = [asyncio.Event() for _ in range(count)]
    async with Runtime(gatherer, store=store, concurrency=2 * count) as runtime:
        run = await runtime.start(gatherer, count, id="run")
        await entered.reach(count)
        for gate in random.Random(0).sample(gates, count):
            gate.set()
        await run.until_waiting()
    async with Runtime(gatherer, store=store) as runtime:
        run, used = await runtime.get("run"), time.process_time()
        await run.signal("go")
        check(await run.result(), sum_below(count))
        check(entered.count, count, "the number of calls executed")
        return time.process_time() - used


@pricing.task
async def price(item: int, table: dict[str, int]) -> int:
    await asyncio.sleep(0.01)
    return table[f"key{item}"]


@pricing.state
async def price_all(count: int) -> int:
    return sum(await fork(price, range(count), {f"key{item}": item for item in range(20_000)}))


async def sharing(store: str, count: int) -> float:
    async with Runtime(pricing, store=store) as runtime:
        check(await runtime.run(pricing, count), sum_below(count))
    return peak_megabytes()


@consumer.task
async def produce(round: int) -> None:
    emit("job", noise(10_000, round))


@consumer.state
async def consume(left: int) -> float:
    if not left:
        return tracemalloc.get_traced_memory()[0] / 1e6
    await produce(left)
    await wait("job")
    return again(left - 1)


async def consuming(store: str, rounds: int) -> float:
    async with Runtime(consumer, store=store) as runtime:
        tracemalloc.start()
        return await runtime.run(consumer, rounds)


@device.task(task_list="far")
async def sync(round: int) -> None:
    if round % 2:
        raise ValueError(round)


@device.state
async def serve(left: int) -> None:
    if not left:
        await wait("never")
    with contextlib.suppress(TaskFailed):
        await sync(left)
    await fork(sync, range(2), return_exceptions=True)
    return again(left - 1)


async def retaining(store: str, rounds: int) -> float:
    async with Runtime(device, store=store) as runtime:
        await (await runtime.start(device, rounds)).until_waiting()
        connection = await runtime.connection()
        while await connection.store.purge(time.time() + 60, 1000):
            pass
    with contextlib.closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database:
        return float(database.execute("select count(*) from all_runs").fetchone()[0])


async def opening(store: str, count: int) -> float:
    async with Runtime(poller, store=store) as runtime:
        await for_each(range(count), lambda _: runtime.start(poller, 0, delay=3600))
    schedules, used = [Schedule(poller, f"{minute} 0 1 1 *", 0) for minute in range(50)], time.process_time()
    async with Runtime(poller, store=store, schedules=schedules):
        return time.process_time() - used


class Cost(NamedTuple):
    name: str
    probe: Target
    size: int
    unit: str
    growth: float
    """How much ten times the job may cost. Half as much again is allowed for noise."""


COSTS = [
    Cost("a loop of {} polls and sleeps", polling, 800, "CPU s", 10),
    Cost("{} sleeping branches, ten at a time", throttling, 3000, "CPU s", 10),
    Cost("one of {} children ends while their parent is parked", one_child_ends, 1000, "CPU s", 10),
    Cost("replaying a `gather` of {} calls with 10 kB each", replaying, 1000, "CPU s", 10),
    Cost("peak memory of {} branches that share 330 kB", sharing, 200, "MB", 1),
    Cost("memory held after {} rounds that each consume an event", consuming, 300, "MB", 1),
    Cost("runs that retention leaves of {} rounds of task-list calls", retaining, 30, "runs", 1),
    Cost("opening with 50 schedules, beside {} runs", opening, 5000, "CPU s", 1),
]


def tenfold(bench: Bench) -> Iterator[Table]:
    figures = []
    for cost in COSTS:
        size = bench.size(cost.size, 1)
        usual, large = (measure(cost.probe, bench.store("sqlite"), each) for each in (size, 10 * size))
        note = f"{number(usual)}, then {number(large)} {cost.unit}"
        name = cost.name.format(f"{size:,}")
        figures.append(Figure(name, large / usual, "x", Goal("at most", 1.5 * cost.growth), note))
    yield Table("The cost of ten times the job", figures)


CASES = [tenfold]

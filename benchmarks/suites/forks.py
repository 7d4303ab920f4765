"""Very wide forks: one whose branches all wait, and what one costs the small runs beside it."""

import asyncio
import time
from collections.abc import Iterator

from asyncflow import Machine, Runtime, fork, sleep
from asyncflow.testing import VirtualClock
from benchmarks.harness.bench import STORES, Bench, Unavailable
from benchmarks.harness.gauges import Stopwatch, Timing, check, sum_below
from benchmarks.harness.probe import measure
from benchmarks.harness.report import Figure, Goal, Table
from benchmarks.machines import chain, fanout

DAY = 86_400

dormitory = Machine[tuple[int, int], int]("dormitory")


@dormitory.task
async def nap(number: int, apart: int) -> int:
    await sleep(DAY + number * apart)
    return number


@dormitory.state
async def all_nap(job: tuple[int, int]) -> int:
    count, apart = job
    return sum(await fork(nap, range(count), apart))


async def sleep_a_day(store: str, count: int) -> tuple[float, Timing]:
    clock = VirtualClock()
    began = clock.time()
    async with Runtime(dormitory, store=store, clock=clock) as runtime:
        with Stopwatch() as watch:
            check(await runtime.run(dormitory, (count, 0)), sum_below(count))
    return (clock.time() - began) / DAY, watch.timing


async def wake_singly(store: str, count: int, wakes: int) -> float:
    """Milliseconds of CPU for each of the first branches to wake, a second apart."""
    clock = VirtualClock()
    async with Runtime(dormitory, store=store, clock=clock, park_after=600, grace=0) as runtime:
        run = await runtime.start(dormitory, (count, 1))
        await clock.advance(DAY, patience=600)
        used = time.process_time()
        await clock.advance(wakes)
        used = time.process_time() - used
        check(f"{wakes + 1} finished" in str(await run.describe()), True, "whether those branches had finished")
    return 1000 * used / wakes


async def beside_a_fork(store: str, width: int) -> list[float]:
    """The milliseconds that each three-step run took, one after another for as long as the fork lasted."""
    delays = []
    async with Runtime(fanout, chain, store=store) as runtime:
        await runtime.run(chain, 3)
        wide = asyncio.ensure_future((await runtime.start(fanout, width)).result())
        while not wide.done():
            with Stopwatch() as watch:
                check(await runtime.run(chain, 3), 3)
            delays.append(1000 * watch.timing.seconds)
        check(await wide, sum_below(width))
    return delays


def sleepers(bench: Bench) -> Iterator[Table]:
    count, wakes = bench.size((100_000, 500), (100, 5))
    days, timing = bench.once(sleep_a_day, count)
    few, many = (bench.once(wake_singly, size, wakes) for size in (count // 10, count))
    yield Table(
        f"{count:,} branches that each sleep a day, on {bench.store_name}",
        [
            Figure("virtual time", days, "days", Goal("at most", 1), f"{timing.seconds:.1f} s of real time"),
            Figure("peak memory", timing.megabytes, "MB", Goal("under", 400)),
            Figure("CPU to wake one", many, "ms"),
            Figure(f"against waking one of {count // 10:,}", many / few, "x", Goal("at most", 1.5)),
        ],
    )


def neighbours(bench: Bench) -> Iterator[Table]:
    width, figures, remark = bench.size(1_000_000, 100), [], ""
    for kind, name in STORES.items():
        try:
            delays = measure(beside_a_fork, bench.store(kind), width)
            figures.append(Figure.median(name, delays, "ms", Goal("at most", 50), f"{len(delays)} runs"))
        except Unavailable as reason:
            remark = f"Left out: {name} ({reason})."
    yield Table(f"The median three-step run beside a fork of {width:,} branches", figures, remark)


CASES = [sleepers, neighbours]

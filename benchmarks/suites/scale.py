"""Very wide forks: what a branch costs, and how much memory they take."""

import asyncio
import functools
import time
from collections.abc import Iterator

from asyncflow import Machine, Runtime, fork
from benchmarks.harness.bench import Bench
from benchmarks.harness.gauges import Timing, sum_below
from benchmarks.harness.report import Figure, Goal, Table
from benchmarks.machines import one_run, time_run

BLOB = 100_000
SLOTS = 50
NAP = 0.05
FLAT = Goal("at most", 1.5)

nested = Machine[int, int]("nested")
heavy = Machine[int, int]("heavy")
sleepy = Machine[int, int]("sleepy")
naps: list[float] = []


@nested.task
async def cell(column: int, first: int) -> int:
    return first + column


@nested.task
async def line(row: int, side: int) -> int:
    return sum(await fork(cell, range(side), row * side))


@nested.state
async def square(side: int) -> int:
    return sum(await fork(line, range(side), side))


@heavy.task
async def blob(number: int) -> str:
    return str(number).ljust(BLOB)


@heavy.state
async def consume(width: int) -> int:
    return sum([int(text[:20]) + len(text) async for text in fork(blob, range(width))])


@sleepy.task
async def nap(number: int) -> int:
    began = time.perf_counter()
    await asyncio.sleep(NAP)
    naps.append(time.perf_counter() - began)
    return number


@sleepy.state
async def dormitory(width: int) -> int:
    return sum(await fork(nap, range(width), limit=SLOTS))


async def busy_share(store: str, width: int) -> float:
    async with Runtime(sleepy, store=store) as runtime:
        timing = await time_run(runtime, sleepy, width, sum_below(width))
    return 100 * sum(naps) / (SLOTS * timing.seconds)


def branch_cost(bench: Bench) -> Iterator[Table]:
    small, usual, large, huge = bench.size((1000, 10_000, 100_000, 1_000_000), (10, 50, 100, 400))
    side = bench.size(1000, 20)

    def flat(width: int) -> Timing:
        return bench.once(one_run, ["benchmarks.machines:fanout"], width, sum_below(width))

    def cost(name: str, branches: int, timings: list[Timing]) -> Figure:
        peak = f"peak {max(each.megabytes for each in timings):.0f} MB"
        return Figure.median(name, [1e6 * each.seconds / branches for each in timings], "µs", note=peak)

    timings = bench.interleave({width: functools.partial(flat, width) for width in (small, usual, large)})
    costs = {width: cost(f"{width:,} branches", width, each) for width, each in timings.items()}
    figures = [
        *costs.values(),
        Figure(f"{large:,} against {small:,}", costs[large].value / costs[small].value, "x", FLAT),
    ]
    for name, timing in (
        (f"{huge:,} branches", flat(huge)),
        (f"{side:,} by {side:,} nested", bench.once(one_run, [f"{__name__}:nested"], side, sum_below(huge))),
    ):
        figures += [
            each := cost(name, huge, [timing]),
            Figure(f"{name} against {usual:,}", each.value / costs[usual].value, "x", FLAT),
            Figure(f"{name}, peak memory", timing.megabytes, "MB", Goal("under", 300)),
        ]
    yield Table(f"The cost of a branch, on {bench.store_name}", figures)


def large_results(bench: Bench) -> Iterator[Table]:
    width = bench.size(10_000, 20)
    timing = bench.once(one_run, [f"{__name__}:heavy"], width, sum_below(width) + width * BLOB)
    yield Table(
        f"`async for` over {width:,} results of {BLOB // 1000} KB, on {bench.store_name}",
        [
            Figure("peak memory", timing.megabytes, "MB", Goal("under", 200)),
            Figure("stored and consumed", width * BLOB / 1e6 / timing.seconds, "MB/s"),
        ],
    )


def busy_slots(bench: Bench) -> Iterator[Table]:
    width = bench.size(5000, 100)
    yield Table(
        f"{width:,} branches that sleep {NAP * 1000:g} ms under `limit={SLOTS}`, on {bench.store_name}",
        [Figure("share of slots busy", bench.once(busy_share, width), "%", Goal("at least", 90))],
    )


CASES = [branch_cost, large_results, busy_slots]

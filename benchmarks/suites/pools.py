"""Reactors: the stream cases, and a CPU-bound fork on pools of processes."""

import functools
from collections.abc import Iterator

from asyncflow import Machine, ReactorPool, Runtime, SimpleReactor, fork
from benchmarks.harness.bench import Bench
from benchmarks.harness.gauges import sum_below
from benchmarks.harness.report import Figure, Goal, Table
from benchmarks.machines import time_run
from benchmarks.suites.streams import stream_memory, stream_speed

crunching = Machine[tuple[int, int], int]("crunching")


@crunching.task(pool="cpu")
def crunch(number: int, effort: int) -> int:
    for each in range(effort):
        number += each
    return number


@crunching.state
async def crunch_all(job: tuple[int, int]) -> int:
    width, effort = job
    return sum(await fork(crunch, range(width), effort))


async def seconds_on(store: str, processes: int, width: int, effort: int) -> float:
    async with (
        ReactorPool.bounded([SimpleReactor(processes, on="process")]) as pool,
        Runtime(crunching, store=store, pools={"cpu": pool}) as runtime,
    ):
        await runtime.run(crunching, (2 * processes, effort))  # starts the processes
        timing = await time_run(runtime, crunching, (width, effort), sum_below(width) + width * sum_below(effort))
    return timing.seconds


def cpu_fork(bench: Bench) -> Iterator[Table]:
    width, effort = bench.size((40, 1_000_000), (4, 1000))
    samples = bench.interleave(
        {count: functools.partial(bench.once, seconds_on, count, width, effort) for count in (1, 2)}
    )
    one, two = Figure.median("one process", samples[1], "s"), Figure.median("two processes", samples[2], "s")
    yield Table(
        f"A fork of {width} branches that each do {effort:,} additions, on {bench.store_name}",
        [one, two, Figure("speed-up", one.value / two.value, "x", Goal("at least", 1.7))],
    )


CASES = [stream_speed, stream_memory, cpu_fork]

"""One fork spread over worker processes on a task list, on PostgreSQL."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from asyncflow import Machine, Runtime, fork
from benchmarks.harness.bench import Bench
from benchmarks.harness.gauges import Stopwatch, Timing, check, peak_megabytes, sum_below
from benchmarks.harness.probe import Probe
from benchmarks.harness.report import Figure, Goal, Table

LEASE = 3.0

spreading = Machine[tuple[int, int, int], int]("spreading")

WIDTHS = {
    (100, 0): 100_000,
    (100, 1): 3000,
    (100, 100): 3000,
    (100_000, 0): 1000,
    (100_000, 1): 1000,
    (100_000, 100): 1000,
}
"""By the bytes in an item, and a branch's milliseconds."""


@spreading.task(task_list="workers")
async def work(item: tuple[int, str], milliseconds: int) -> int:
    """A millisecond is spent computing, and anything longer awaiting."""
    if milliseconds == 1:
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
    elif milliseconds:
        await asyncio.sleep(milliseconds / 1000)
    return item[0]


@spreading.state
async def spread_out(job: tuple[int, int, int]) -> int:
    width, size, milliseconds = job
    noise = random.Random(0).randbytes
    items = ((number, noise(size // 2).hex()) for number in range(width))
    return sum(await fork(work, items, milliseconds))


async def serve(store: str, peaks: Path | None = None) -> AsyncIterator[None]:
    """It keeps its peak memory in a file, as it ends by being killed."""
    async with Runtime(spreading, store=store, task_lists=["workers"], lease=LEASE):
        yield
        while True:
            if peaks is not None:
                with peaks.open("a") as file:
                    print(peak_megabytes(), file=file)
            await asyncio.sleep(0.2)


async def run_fork(store: str, width: int, size: int, milliseconds: int) -> AsyncIterator[Timing | None]:
    """Yields as the fork begins, and then its timing."""
    async with Runtime(spreading, store=store, task_lists=["default"]) as runtime:
        await runtime.run(spreading, (10, 0, 0))
        yield None
        with Stopwatch() as watch:
            check(await runtime.run(spreading, (width, size, milliseconds)), sum_below(width))
    yield watch.timing


def spread_rate(store: str, width: int, size: int = 0, milliseconds: int = 0, workers: int = 2) -> float:
    """Branches a second, from the run's start to its result. `store` is the URL of an empty one."""
    with contextlib.ExitStack() as stack:
        for _ in range(workers):
            stack.enter_context(Probe(serve, store)).answer()
        parent = stack.enter_context(Probe(run_fork, store, width, size, milliseconds))
        parent.answer()
        return width / float(parent.answer().seconds)


def _rate(bench: Bench, *job: int, workers: int = 2) -> float:
    return spread_rate(bench.store("postgres"), *job, workers=workers)  # type: ignore[misc]


def spread_rates(bench: Bench) -> Iterator[Table]:
    figures = []
    for (size, milliseconds), width in bench.size(WIDTHS, {(100, 0): 20}).items():
        name = f"{width:,} branches of {milliseconds} ms, with items of {size:,} bytes"
        figures.append(Figure(name, _rate(bench, width, size, milliseconds), "branches/s"))
    yield Table("A fork spread over two workers", figures)


def second_worker(bench: Bench) -> Iterator[Table]:
    width = bench.size(4000, 20)
    turns = {f"{n} worker(s)": functools.partial(_rate, bench, width, 0, 1, workers=n) for n in (1, 2)}
    one, two = (Figure.median(name, each, "branches/s") for name, each in bench.interleave(turns).items())
    gain = Figure("two against one", two.value / one.value, "x", Goal("at least", 1.7))
    yield Table(f"{width:,} branches that each compute for 1 ms", [one, two, gain])


def killed_workers(bench: Bench) -> Iterator[Table]:
    store, peaks = bench.store("postgres"), bench.folder() / "peaks"
    width, pause = bench.size((1_000_000, 2.0), (20, 0.05))
    with contextlib.ExitStack() as stack:

        def hire() -> Probe:
            (worker := stack.enter_context(Probe(serve, store, peaks))).answer()
            return worker

        victim, _ = hire(), hire()
        parent = stack.enter_context(Probe(run_fork, store, width, 0, 0))
        parent.answer()
        for _ in range(2):
            time.sleep(pause)
            victim.kill()
            victim = hire()
        timing = parent.answer()
    yield Table(
        f"A spread fork of {width:,} branches, with a worker killed twice",
        [
            Figure("until the right result", timing.seconds, "s"),
            Figure("peak memory of the fork's process", timing.megabytes, "MB", Goal("under", 400)),
            Figure("peak memory of a worker", max(map(float, peaks.read_text().split())), "MB", Goal("under", 400)),
        ],
    )


CASES = [spread_rates, second_worker, killed_workers]

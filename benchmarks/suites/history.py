"""Long histories, on SQLite: resuming from them and reading them."""

import asyncio
import functools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from asyncflow import Client, Machine, Runtime, again, fork, wait
from asyncflow.stores import from_url
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Append, Create, Store
from benchmarks.harness.bench import Bench
from benchmarks.harness.gauges import Stopwatch, Tally, check, peak_megabytes, sum_below
from benchmarks.harness.probe import measure
from benchmarks.harness.report import Figure, Goal, Table
from benchmarks.machines import passed, shut_gate

RUN = "long"

veteran = Machine[int, int]("veteran")
looping = Machine[int, int]("looping")
executed = Tally()


@veteran.task
async def chore(number: int) -> int:
    executed.add()
    return number


@veteran.state
async def toil(count: int) -> int:
    return sum(await fork(chore, range(count)))


@veteran.state(needs=(toil,))
async def rest(total: int) -> int:
    await wait("go")
    return total


@looping.task
async def leave(turns: int) -> int:
    return turns


@looping.state
async def turn(count: int, done: int = 0) -> int:
    if done == count:
        return await leave(done)
    executed.add()
    return again(count, done + 1)


async def build_veteran(store: str, count: int) -> None:
    async with Runtime(veteran, store=store) as runtime:
        run = await runtime.start(veteran, count, id=RUN)
        await executed.reach(count)
        await run.until_waiting()
    async with Client(store) as client:
        await (await client.get(RUN)).signal("go")


async def build_loop(store: str, count: int) -> None:
    """An fsync for each turn would take minutes, so the loop turns in memory.

    It is copied while its last turn runs, which leaves what a kill would: no farewell and no last checkpoint.
    """
    memory = Memory()
    async with Runtime(looping, store=MemoryStore(memory), grace=0, overrides={leave: shut_gate}) as runtime:
        await runtime.start(looping, count, id=RUN)
        await passed.reach(1)
        await copy_run(MemoryStore(memory), from_url(store))


async def copy_run(source: Store, target: Store) -> None:
    for store in (source, target):
        await store.open(None, lambda: None)
    [row] = await source.get([RUN])
    checkpoint = await source.checkpoint(RUN)
    first, *batches = await source.read(RUN, 1, row.seq, False)
    while (seq := batches[-1].seq + batches[-1].count) <= row.seq:
        batches += await source.read(RUN, seq, row.seq, False)
    for operation in (
        Create(RUN, row.machine, row.epoch, first, "running"),
        Append(RUN, row.epoch, first.count, batches, "running", release=True, due=0.0, checkpoint=checkpoint),
    ):
        check(await target.commit([operation], time.time()), [True], "whether the copy was accepted")
    await asyncio.gather(source.close(), target.close())


async def resume(store: str, expected: int) -> float:
    """Milliseconds from opening the runtime to the run's result."""
    runtime = Runtime(veteran, looping, store=store)
    with Stopwatch() as watch:
        await runtime.__aenter__()
        result = await (await runtime.get(RUN)).result()
    await runtime.aclose()
    check(result, expected)
    check(executed.count, 0, "the number of finished states that ran again")
    return 1000 * watch.timing.seconds


async def read(store: str, finished: int) -> tuple[float, float]:
    """Events a second, and how many megabytes the peak rose by after the first tenth."""
    seq = done = 0
    early = 0.0
    async with Client(store) as client:
        run = await client.get(RUN)
        with Stopwatch() as watch:
            async for event in run.history():
                seq += 1
                if event.seq != seq:
                    check(event.seq, seq, "an event's number")
                done += event.kind == "done"
                if seq == finished // 10:
                    early = peak_megabytes()
    check(done, finished + 2, "the number of outcomes")  # the branches, their join and the state that forked
    return seq / watch.timing.seconds, watch.timing.megabytes - early


def resume_a_copy(bench: Bench, store: str, expected: int) -> float:
    original = Path(store.removeprefix("sqlite:///"))
    folder = shutil.copytree(original.parent, bench.folder() / "copy")
    os.sync()  # or the run's first commit would pay for writing the copy
    return measure(resume, f"sqlite:///{folder / original.name}", expected)


def compare(bench: Bench, what: str, built: dict[int, tuple[str, int]]) -> Table:
    """`built` gives a store and its run's result for two sizes, the smaller first."""
    samples = bench.interleave({size: functools.partial(resume_a_copy, bench, *each) for size, each in built.items()})
    short, long = (Figure.median(f"{size:,} {what}", each, "ms") for size, each in samples.items())
    ratio = Figure("the longer against the shorter", long.value / short.value, "x", Goal("at most", 2))
    return Table(f"Resuming after many {what}, on SQLite", [short, long, ratio])


def finished_states(bench: Bench) -> Iterator[Table]:
    built = {size: (bench.store("sqlite"), sum_below(size)) for size in bench.size((10_000, 1_000_000), (20, 500))}
    for size, (store, _) in built.items():
        measure(build_veteran, store, size)
    yield compare(bench, "finished states", built)

    size = max(built)
    rates, growths = zip(*[measure(read, built[size][0], size) for _ in range(bench.rounds)], strict=True)
    yield Table(
        f"`run.history()` over {size:,} finished states, on SQLite",
        [
            Figure.median("rate", rates, "events/s", Goal("at least", 200_000)),
            Figure.median("growth in peak memory after the first tenth", growths, "MB", Goal("under", 10)),
        ],
    )


def long_loop(bench: Bench) -> Iterator[Table]:
    built = {size: (bench.store("sqlite"), size) for size in bench.size((200, 200_000), (5, 300))}
    for size, (store, _) in built.items():
        measure(build_loop, store, size)
    yield compare(bench, "turns of `again`", built)


CASES = [finished_states, long_loop]

"""Several processes on one PostgreSQL server."""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from urllib.parse import parse_qs

from asyncflow import Client, Machine, Runtime, fork
from benchmarks.harness.bench import Bench, Unavailable, require
from benchmarks.harness.gauges import Timing, check, sum_below
from benchmarks.harness.probe import Probe, Target, measure
from benchmarks.harness.report import Figure, Goal, Table
from benchmarks.machines import (
    check_numbered,
    drain,
    gated,
    passed,
    prepared,
    stall,
    start_numbered,
    time_run,
)

WORKERS = 2

scattered = Machine[int, int]("scattered")
stamped = Machine[float, float]("stamped")


@scattered.task(task_list="workers")
async def remote(number: int) -> int:
    return number


@scattered.state
async def scatter(width: int) -> int:
    return sum(await fork(remote, range(width)))


@stamped.state
async def since(sent: float) -> float:
    return time.time() - sent


async def serve_list(store: str, number: int) -> AsyncIterator[None]:
    async with Runtime(scattered, store=store, task_lists=["workers"]) as runtime:
        yield
        await runtime.serve()


async def fork_over_list(store: str, width: int) -> Timing:
    async with Runtime(scattered, store=store, task_lists=["default"]) as runtime:
        await runtime.run(scattered, 10)
        return await time_run(runtime, scattered, width, sum_below(width))


async def serve_starts(store: str) -> AsyncIterator[None]:
    async with Runtime(stamped, store=store) as runtime:
        yield
        await runtime.serve()


async def start_delays(store: str, count: int) -> list[float]:
    delays = []
    async with Client(store) as client:
        for _ in range(count):
            await asyncio.sleep(0.013)  # lets the worker fall idle, out of step with its own polling
            delays.append(1000 * await client.run(stamped, time.time()))
    check(min(delays) > 0, True, "whether every run began after it was started")
    return delays


async def stand_by(store: str, count: int, lease: float) -> AsyncIterator[float | None]:
    """Yields once it is serving, and then the time at which it had resumed every run."""
    async with Runtime(gated, store=store, lease=lease) as runtime:
        await asyncio.sleep(lease / 2)
        check(passed.count, 0, "the number of runs taken from a live owner")
        yield None
        await passed.reach(count)
        resumed = time.time()
        await check_numbered(runtime, count)
        check(prepared.count, 0, "the number of finished steps that ran again")
    yield resumed


async def load_finished(store: str, count: int) -> None:
    """Finish one real run, and copy its rows `count` times."""
    import asyncpg

    async with Runtime(gated, store=store) as runtime:
        await runtime.run(gated, 0, id="model")
    dsn, _, query = store.partition("?")
    database = await asyncpg.connect(dsn, server_settings={"search_path": parse_qs(query)["schema"][0]})
    columns = "machine, status, epoch, seq, created, updated, finished"
    await database.execute(
        f"""with model as (select * from runs where id = 'model'), copies as (
            insert into runs(id, {columns})
            select 'old-' || lpad(n::text, 28, '0'), {columns} from model, generate_series(1, $1) n returning number
        )
        insert into history select copies.number, h.seq, h.time, h.count, h.body
        from copies, (select * from history where run = (select number from model)) h""",
        count,
    )
    check(await database.fetchval("select count(*) from runs where status = 'completed'"), count + 1, "the rows")
    # A table that filled over months would have no vacuum or checkpoint owing.
    await database.execute("vacuum analyze runs, history")
    await database.execute("checkpoint")
    await database.close()


async def enqueue(store: str, count: int, prefix: str) -> None:
    async with Client(store) as client:
        await start_numbered(client, gated, count, prefix)


def fork_rate(worker: Target, parent: Target, address: str, width: int) -> float:
    with contextlib.ExitStack() as stack:
        for number in range(WORKERS):
            stack.enter_context(Probe(worker, address, number)).answer()
        return width / measure(parent, address, width).seconds


def task_list_fork(bench: Bench) -> Iterator[Table]:
    ours, theirs = bench.size((3000, 300), (10, 10))
    turns = {
        f"asyncflow, {ours:,} branches": lambda: fork_rate(serve_list, fork_over_list, bench.store("postgres"), ours)
    }
    remark = ""
    try:
        require("dbos")
        targets = [f"benchmarks.peers.on_dbos:{name}" for name in ("serve_queue", "fork_over_queue")]
        turns[f"DBOS's queue, {theirs:,} branches"] = functools.partial(fork_rate, *targets, bench.postgres.dsn, theirs)
    except Unavailable as reason:
        remark = f"Left out: DBOS ({reason})."
    figures = [Figure.median(name, each, "branches/s") for name, each in bench.interleave(turns).items()]
    if not remark:
        figures.append(Figure("against DBOS", figures[0].value / figures[1].value, "x", Goal("at least", 3)))
    yield Table(f"A fork served by {WORKERS} other processes", figures, remark)


def remote_start(bench: Bench) -> Iterator[Table]:
    store, count = bench.store("postgres"), bench.size(100, 3)
    with Probe(serve_starts, store) as worker:
        worker.answer()
        delays = measure(start_delays, store, count)
    figure = Figure.median("from `start()` to the state's first line", delays, "ms", Goal("under", 10))
    yield Table(f"A start from another process, median of {count}", [figure])


def takeover(bench: Bench) -> Iterator[Table]:
    store, (count, lease) = bench.store("postgres"), bench.size((100, 4.0), (3, 1.0))
    with Probe(stall, store, count, lease) as owner:
        owner.answer()
        with Probe(stand_by, store, count, lease) as heir:
            heir.answer()
            killed = time.time()
            owner.kill()
            delay = heir.answer() - killed
    figure = Figure(f"until another process has resumed all {count} runs", delay, "s", Goal("at most", lease + 2))
    yield Table(f"Takeover after `kill -9`, with a lease of {lease:g} s", [figure])


def claiming(bench: Bench) -> Iterator[Table]:
    finished, count = bench.size((1_000_000, 3000), (100, 10))
    stores = {size: bench.store("postgres") for size in (0, finished)}
    for size, store in stores.items():
        measure(load_finished, store, size)

    def rate(store: str) -> float:
        prefix = f"{uuid.uuid4()}-"
        measure(enqueue, store, count, prefix)
        return count / measure(drain, store, count, count, prefix).seconds

    turns = {f"{size:,} finished runs in the tables": functools.partial(rate, store) for size, store in stores.items()}
    empty, full = (Figure.median(name, each, "runs/s") for name, each in bench.interleave(turns).items())
    ratio = Figure("time taken, full against empty", empty.value / full.value, "x", Goal("at most", 1.1))
    remark = "The goal is to be no slower, with a tenth allowed for noise."
    yield Table(f"Claiming and executing a backlog of {count:,} runs", [empty, full, ratio], remark)


CASES = [task_list_fork, remote_start, takeover, claiming]

"""DBOS: async steps, in WAL mode on SQLite; and a fan-out over a queue that other processes serve."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator

from dbos import DBOS

from benchmarks.harness.gauges import Stopwatch, Timing, check, sum_below
from benchmarks.peers.workloads import Engine

QUEUE = "workers"
POLL_SECONDS = 0.05
"""For the queue and for results. With the default of a second, a short fan-out would mostly measure waiting."""


@DBOS.step()
async def echo(number: int) -> int:
    return number


@DBOS.workflow()
async def fanout(width: int) -> int:
    return sum(await asyncio.gather(*map(echo, range(width))))


@DBOS.workflow()
async def chain(length: int) -> int:
    reached = 0
    while reached < length:
        reached = await echo(reached + 1)
    return reached


@DBOS.workflow()
async def queued(number: int) -> int:
    return number


@DBOS.workflow()
async def queue_fanout(width: int) -> int:
    handles = [await DBOS.enqueue_workflow_async(QUEUE, queued, number) for number in range(width)]
    return sum([await handle.get_result(polling_interval_sec=POLL_SECONDS) for handle in handles])


def launch(address: str, executor: str, queues: list[str]) -> None:
    settings = {"name": "bench", "application_version": "1", "executor_id": executor, "log_level": "ERROR"}
    DBOS(config={"system_database_url": address, **settings})
    DBOS.listen_queues(queues)
    DBOS.launch()


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    if address.startswith("sqlite"):
        # DBOS leaves the journal mode alone, and the file keeps it.
        with contextlib.closing(sqlite3.connect(address.removeprefix("sqlite:///"))) as database:
            database.execute("pragma journal_mode = wal")
    launch(address, "only", [])
    yield Engine(fanout, chain)


async def serve_queue(address: str, number: int) -> AsyncIterator[None]:
    launch(address, f"worker-{number}", [QUEUE])
    await DBOS.register_queue_async(QUEUE, polling_interval_sec=POLL_SECONDS)
    yield
    await asyncio.Future()


async def fork_over_queue(address: str, width: int) -> Timing:
    launch(address, "parent", [])
    await queue_fanout(10)
    with Stopwatch() as watch:
        total = await queue_fanout(width)
    check(total, sum_below(width))
    return watch.timing

"""Jobs that pass through PostgreSQL, the same for every queue: they are stored first, and then one worker does them."""

import asyncio
import base64
import importlib
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from benchmarks.harness.gauges import Stopwatch, Tally, check

_DIGITS = 9
_AT_ONCE = 1000
_BYTES_AT_ONCE = 4_000_000


class Backlog(NamedTuple):
    """What a driver's `backlog(store, limit, do)` context manager gives. Each job calls `do` with its text."""

    store: Callable[[list[str]], Awaitable[object]]
    work: Callable[[], Coroutine[Any, Any, object]]
    any_left: Callable[[], Awaitable[bool]]
    database: Any
    """An asyncpg connection."""


class Rates(NamedTuple):
    """In jobs a second."""

    stored: float
    drained: float
    worker_microseconds: float
    """Of the processor, for each job that was drained."""


def texts(count: int, size: int) -> list[str]:
    """Each begins with its number. The rest is random, so that no store gains by compressing it."""
    chance = random.Random(size)
    return [(f"{n:0{_DIGITS}}" + base64.b64encode(chance.randbytes(size)).decode())[:size] for n in range(count)]


async def store_and_drain(driver: str, store: str, count: int, size: int, limit: int | None) -> Rates:
    jobs, sizes, done = texts(count, size), dict[int, int](), Tally()

    def do(text: str) -> None:
        sizes[int(text[:_DIGITS])] = len(text)
        done.add()

    async with importlib.import_module(f"benchmarks.peers.{driver}").backlog(store, limit, do) as backlog:
        at_once = min(_AT_ONCE, _BYTES_AT_ONCE // size)
        with Stopwatch() as storing:
            for start in range(0, count, at_once):
                await backlog.store(jobs[start : start + at_once])
        await backlog.database.execute("analyze")
        began = time.process_time()
        with Stopwatch() as draining:
            worker = asyncio.create_task(backlog.work())
            await asyncio.wait([worker, asyncio.create_task(done.reach(count))], return_when="FIRST_COMPLETED")
            if worker.done():
                worker.result()
            while await backlog.any_left():
                await asyncio.sleep(0.005)
        used = time.process_time() - began
        worker.cancel()
        await asyncio.wait([worker], timeout=5)
    check((done.count, sizes), (count, dict.fromkeys(range(count), size)), "the jobs that were done")
    return Rates(count / storing.timing.seconds, count / draining.timing.seconds, 1e6 * used / count)

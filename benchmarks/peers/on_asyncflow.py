"""asyncflow, with its default settings."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from urllib.parse import parse_qs

from asyncflow import Client, Machine, Runtime
from benchmarks.machines import chain, fanout
from benchmarks.peers.jobs import Backlog
from benchmarks.peers.workloads import Engine


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    async with Runtime(fanout, chain, store=address) as runtime:
        yield Engine(functools.partial(runtime.run, fanout), functools.partial(runtime.run, chain))


@contextlib.asynccontextmanager
async def backlog(store: str, limit: int | None, do: Callable[[str], None]) -> AsyncIterator[Backlog]:
    import asyncpg

    jobs = Machine[str, None]("jobs")

    @jobs.state(limit=limit)
    async def job(text: str) -> None:
        do(text)

    dsn, _, query = store.partition("?")
    database = await asyncpg.connect(dsn, server_settings={"search_path": parse_qs(query)["schema"][0]})
    await (await Runtime(jobs, store=store).__aenter__()).aclose()  # so that its imports are not timed
    async with Client(store) as client:
        yield Backlog(
            lambda texts: asyncio.gather(*[client.start(jobs, text) for text in texts]),
            Runtime(jobs, store=store).serve,
            lambda: database.fetchval("select exists(select from runs where status <> 'completed')"),
            database,
        )

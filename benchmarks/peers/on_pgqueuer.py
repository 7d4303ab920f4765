"""pgqueuer, in batches of 100 and with a connection for its worker alone."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from urllib.parse import parse_qs

import asyncpg
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from benchmarks.peers.jobs import Backlog


@contextlib.asynccontextmanager
async def backlog(store: str, limit: int | None, do: Callable[[str], None]) -> AsyncIterator[Backlog]:
    dsn, _, query = store.partition("?")
    [schema] = parse_qs(query)["schema"]
    connect = functools.partial(asyncpg.connect, dsn, server_settings={"search_path": schema})
    queries = Queries(AsyncpgDriver(database := await connect()))
    await database.execute(f"create schema {schema}")
    await queries.install()

    async def work() -> None:
        manager = QueueManager(Queries(AsyncpgDriver(await connect())))

        @manager.entrypoint("job", concurrency_limit=limit or 0)
        async def job(stored) -> None:
            do(stored.payload.decode())

        await manager.run(batch_size=100)

    yield Backlog(
        lambda texts: queries.enqueue(["job"] * len(texts), [each.encode() for each in texts], [0] * len(texts)),
        work,
        lambda: database.fetchval("select exists(select from pgqueuer)"),
        database,
    )

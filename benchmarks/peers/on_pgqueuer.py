"""pgqueuer, in batches of 100 and with a connection for its worker alone, which is its quickest."""

import contextlib
from collections.abc import AsyncIterator, Callable
from urllib.parse import parse_qs

import asyncpg
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from benchmarks.peers.jobs import Backlog


@contextlib.asynccontextmanager
async def backlog(store: str, limit: int | None, do: Callable[[str], None]) -> AsyncIterator[Backlog]:
    dsn, _, query = store.partition("?")
    [schema] = parse_qs(query)["schema"]
    mine, workers = [await asyncpg.connect(dsn, server_settings={"search_path": schema}) for _ in range(2)]
    queries, manager = Queries(AsyncpgDriver(mine)), QueueManager(Queries(AsyncpgDriver(workers)))
    await mine.execute(f"create schema {schema}")
    await queries.install()

    @manager.entrypoint("job", concurrency_limit=limit or 0)
    async def job(stored) -> None:
        do(stored.payload.decode())

    yield Backlog(
        lambda texts: queries.enqueue(["job"] * len(texts), [each.encode() for each in texts], [0] * len(texts)),
        lambda: manager.run(batch_size=100),
        lambda: mine.fetchval("select exists(select from pgqueuer)"),
        mine,
    )

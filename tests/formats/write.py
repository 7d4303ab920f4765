"""`python -m tests.formats.write` adds a database of today's format for each SQL store, where there is none."""

import asyncio
import contextlib
import gzip
import re
import tempfile
from pathlib import Path

from asyncflow import RunCancelled, RunFailed, Runtime
from asyncflow.stores.postgres import schema as postgres_schema
from asyncflow.stores.sqlite import schema as sqlite_schema
from tests.formats.machines import approved, counter, order, orders, pick
from tests.support.postgres import Postgres

HERE = Path(__file__).parent
CURRENT = [HERE / f"sqlite-{sqlite_schema.FORMAT}.gz", HERE / f"postgres-{len(postgres_schema.MIGRATIONS)}.gz"]


async def fill(url):
    async with Runtime(orders, counter, store=url, resources={list: [], str: "then"}) as runtime:
        ids = "done", "failed", "signal", "timer", "parent", "cancelled"
        runs = {id: await runtime.start(orders, order(id), id) for id in ids}
        for run in runs.values():
            await run.until_waiting()
        await runs["signal"].signal(approved, True, key="later", delay=86400)
        await runs["cancelled"].cancel()
        with contextlib.suppress(RunCancelled, RunFailed):
            await runs["cancelled"].result()
        await runtime.start(orders, order("delayed"), "delayed", delay=3600)


def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(fill(f"sqlite:///{folder}/store.db"))
        return Path(folder, "store.db").read_bytes()


def dump(server):
    script = server.tool("pg_dump", "--no-owner", "--inserts", "--schema=released")
    return re.sub(rb"^\\.*\n", b"", script, flags=re.M)  # psql's own commands differ between its versions


def postgres():
    with Postgres() as server:
        asyncio.run(fill(f"{server.dsn}?schema=released"))
        return dump(server)


if __name__ == "__main__":
    pick.fn.__code__ = pick.fn.__code__.replace(co_filename="machines.py")  # its traceback is stored
    for file, make in zip(CURRENT, (sqlite, postgres), strict=True):
        if not file.exists():
            file.write_bytes(gzip.compress(make(), mtime=0))
            print("wrote", file.name)

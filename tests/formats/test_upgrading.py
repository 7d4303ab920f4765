"""Workers and clients of one format, when a release with another opens their store."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

import pytest

from asyncflow import Client, Runtime, StoreError
from asyncflow.stores.sqlite.presence import Presence
from asyncflow.testing import VirtualClock
from tests.formats.machines import counter, order, orders
from tests.postgres.conftest import connect, db, pgbouncer  # noqa: F401
from tests.support.postgres import Postgres

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


def sqlite(url):
    return contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))


async def query(url, sql):
    """The first value that a statement gives, if any."""
    if url.startswith("sqlite"):
        with sqlite(url) as connection:
            return next(iter(connection.execute(sql).fetchall()), [None])[0]
    import asyncpg

    dsn, _, schema = url.partition("?schema=")
    connection = await asyncpg.connect(dsn, server_settings={"search_path": schema})
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


async def count_runs(url):
    async with Client(url) as client:
        return len([info async for info in client.runs()])


@pytest.mark.parametrize("name", ["sqlite-1.gz", "postgres-1.gz", "postgres-2.gz"])
async def test_a_run_that_an_earlier_release_blocked_is_offered(restore, name):
    await query(
        url := restore(name), "update runs set status = 'blocked', reason = 'why', due = null where id = 'timer'"
    )
    async with Client(url) as client:
        assert [(info.id, info.reason) async for info in client.runs(status="blocked")] == [("timer", "why")]
    options = {"resources": {list: [], str: "now"}, "clock": VirtualClock(), "leftovers": True}
    async with Runtime(orders, counter, store=url, **options) as runtime:
        assert (await (await runtime.get("timer")).result())[0] == order("timer")


@pytest.mark.parametrize("name", ["postgres-1.gz", "postgres-2.gz"])
async def test_a_migration_that_several_begin_at_once_is_applied_once_and_keeps_the_runs(restore, name):
    from asyncflow.stores.postgres.schema import FORMAT

    url = restore(name)
    assert await asyncio.gather(*(count_runs(url) for _ in range(3))) == [8] * 3
    assert await query(url, "select version from format") == FORMAT


async def test_sqlite_is_not_migrated_under_a_live_worker(restore):
    path = Path((url := restore("sqlite-1.gz")).removeprefix("sqlite:///"))
    before, worker = path.read_bytes(), Presence(path, 15.0)
    Path(f"{path}-worker-{'d' * 12}-15000").touch()  # a dead one's
    with contextlib.ExitStack() as stack:
        stack.callback(worker.leave)
        with pytest.raises(StoreError, match=r"format 1.* 1 worker\(s\) of the earlier release.*stop them"):
            await count_runs(url)
        assert path.read_bytes() == before
    assert await count_runs(url) == 8
    assert not list(path.parent.glob("*worker*"))


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
async def test_postgres_is_not_migrated_under_a_live_worker(restore, request, pooled):
    url = restore("postgres-2.gz")
    ours = request.getfixturevalue("pgbouncer").through(url) if pooled else url
    await query(url, "select renew('earlier', 60)")
    with pytest.raises(StoreError, match=r"format 2.* 1 worker\(s\) of the earlier release.*stop them"):
        await count_runs(ours)
    assert await query(url, "select version from format") == 2
    await query(url, "update workers set lease = '1ms', expires = now()")
    assert await count_runs(ours) == 8


async def test_a_connected_client_of_sqlites_first_format_is_told_to_upgrade(restore):
    with sqlite(url := restore("sqlite-1.gz")) as earlier:
        assert earlier.execute("select status from runs where id = 'done'").fetchall() == [("completed",)]
        await count_runs(url)
        for sql in (
            "select runs.* from runs",
            "insert into runs(id) values ('new') on conflict do nothing",
            "update runs set due = 0",
        ):
            with pytest.raises(sqlite3.Error, match="upgrade asyncflow"):
                earlier.execute(sql)


async def test_a_connected_client_of_an_earlier_postgres_format_is_refused_and_told_to_upgrade(restore, db):  # noqa: F811
    import asyncpg

    from asyncflow.stores.postgres import wire
    from tests.stores.operations import create

    schema, work = (url := restore("postgres-2.gz")).rpartition("=")[2], wire.pack([create("new")])
    get = await db.prepare(f"select * from {schema}.get_runs($1)")
    assert len(await get.fetch(["done"])) == 1
    await count_runs(url)
    assert await db.fetchval(f"select {schema}.commit_group('earlier', 0, $1, $2)", *work) == "[]"
    for call in (
        lambda: get.fetch(["done"]),
        lambda: db.fetch(f"select * from {schema}.enlist(0, $1, $2)", *work),
        lambda: db.fetch(f"select * from {schema}.renew('earlier', 60)"),
    ):
        with pytest.raises(asyncpg.PostgresError, match="upgrade asyncflow"):
            await call()
    assert await count_runs(url) == 8


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "transaction"])
async def test_a_client_raises_and_writes_nothing_once_a_later_release_has_migrated(request, tmp_path, kind):
    url = f"sqlite:///{tmp_path}/store.db" if kind == "sqlite" else request.getfixturevalue("postgres").url()
    mark = "pragma user_version = {}" if kind == "sqlite" else "update format set version = {}"
    async with Client(url) as client, contextlib.AsyncExitStack() as stack:
        run, through = await client.start("m", id="x"), {}
        if kind == "transaction":
            import asyncpg

            through["connection"] = await asyncpg.connect(url.partition("?")[0])
            stack.push_async_callback(through["connection"].close)
        ours = await query(url, "pragma user_version" if kind == "sqlite" else "select version from format")
        await query(url, mark.format(ours + 1))
        for attempt in (
            lambda: client.start("m", id="y", **through),
            lambda: run.signal("go", **through),
            run.cancel,
            run.retry,
            run.describe,
        ):
            with pytest.raises(StoreError, match="upgrade asyncflow"):
                await attempt()
        await query(url, mark.format(ours))
        assert ([info.id async for info in client.runs()], (await run.describe()).signals) == (["x"], ())


async def test_a_role_keeps_its_grants_across_a_migration(restore, postgres):
    schema = (url := restore("postgres-2.gz")).rpartition("=")[2]
    await query(url, f"create role {schema} login password '{postgres.password}'")
    await query(url, f"grant usage on schema {schema} to {schema}")
    await query(url, f"grant select, insert, update, delete on all tables in schema {schema} to {schema}")
    await count_runs(url)
    async with Client(url.replace(f"//{postgres.user}:", f"//{schema}:")) as client:
        await (await client.get("failed")).retry()


async def test_a_database_that_publishes_all_its_tables_can_hold_a_new_store_or_a_migrated_one(restore, postgres):
    with Postgres(fsync=False, wal_level="logical") as server:
        urls = [restore("postgres-1.gz", server), restore("postgres-2.gz", server), server.url()]
        server.tool("psql", "--command=create publication everything for all tables")
        lacking = """select array_agg(relname) from pg_class c
            where relnamespace = current_schema::regnamespace and relkind = 'r' and relreplident <> 'f'
                and not exists(select from pg_index where indrelid = c.oid and indisprimary)"""
        assert [(await count_runs(url), await query(url, lacking)) for url in urls] == [(8, None), (8, None), (0, None)]

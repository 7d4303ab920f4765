"""`connection=`: starts and signals inside the application's own transaction."""

import asyncio
import contextlib
from urllib.parse import quote

import pytest

from asyncflow import Client, Machine, RunConflict, RunFinished, RunNotFound, StoreError, UsageError, child
from tests.postgres.machines import echo, number
from tests.stores.operations import NOW, append, bodies, claim, create, land, own, poll, release, row, send
from tests.support import eventually, reaches

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


class Undo(Exception):
    pass


@contextlib.asynccontextmanager
async def with_asyncpg(dsn):
    import asyncpg

    async with asyncpg.create_pool(dsn, min_size=1) as pool, pool.acquire() as connection, connection.transaction():
        yield connection, connection.execute


@contextlib.asynccontextmanager
async def with_psycopg(dsn):
    import psycopg

    async with await psycopg.AsyncConnection.connect(dsn, row_factory=psycopg.rows.dict_row) as connection:
        yield connection, connection.execute


def with_sqlalchemy(driver, session):
    @contextlib.asynccontextmanager
    async def transaction(dsn):
        from sqlalchemy import text
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

        engine = create_async_engine(dsn.replace("://", f"+{driver}://"))
        try:
            async with (async_sessionmaker(engine) if session else engine).begin() as connection:
                yield connection, lambda sql: connection.execute(text(sql))
        finally:
            await engine.dispose()

    return transaction


@pytest.mark.parametrize(
    "transaction",
    [with_asyncpg, with_psycopg, with_sqlalchemy("asyncpg", True), with_sqlalchemy("psycopg", False)],
    ids=["asyncpg pool", "psycopg", "sqlalchemy session", "sqlalchemy connection"],
)
async def test_a_start_and_a_signal_share_the_fate_of_the_applications_row(
    transaction, postgres, url, start, db, schema
):
    runtime, orders = await start(echo, store=url + quote(' :odd %s "name"')), f"{schema}_orders"
    await db.execute(f"create table {orders}(n integer)")
    waiting = await runtime.start(echo, 100)

    async def order(n, fail):
        async with transaction(postgres.dsn) as (connection, execute):
            run = await runtime.start(echo, n, id="order", connection=connection)
            await runtime.start(echo, n, id="order", connection=connection)
            with pytest.raises(RunConflict):
                await runtime.start(echo, -1, id="order", connection=connection)
            await run.signal(number, 10, connection=connection)
            await waiting.signal(number, n, key="once", connection=connection)
            await execute(f"insert into {orders} values ({n})")
            with pytest.raises(RunNotFound):
                await runtime.get("order")
            if fail:
                raise Undo
        return run

    with pytest.raises(Undo):
        await order(1, fail=True)
    assert (await (await order(2, fail=False)).result(), await waiting.result()) == (12, 102)
    assert await db.fetchval(f"select array_agg(n) from {orders}") == [2]
    async with transaction(postgres.dsn) as (connection, _):
        with pytest.raises(RunFinished):
            await waiting.signal(number, 3, connection=connection)


async def test_an_open_transaction_holds_nobody_up(start, db):
    runtime = await start(echo, park_after=0)
    signalled = await runtime.start(echo, 0)
    await reaches(signalled, "waiting")
    async with asyncio.timeout(30):
        async with db.transaction():
            await signalled.signal(number, 1, key="k", connection=db)
            await runtime.start(echo, 5, id="contested", connection=db)
            rival = asyncio.create_task(runtime.start(echo, 5, id="contested"))
            await signalled.signal(number, 2, key="k")
            assert await signalled.result() == 2
            others = await asyncio.gather(*(runtime.start(echo, n) for n in range(20)))
            await asyncio.gather(*(run.signal(number, 1) for run in others))
            assert [await run.result() for run in others] == list(range(1, 21))
            assert not rival.done()
        await (await rival).signal(number, 1)
        assert await (await rival).result() == 6


@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_a_child_whose_id_a_transaction_holds_waits_alone(start, db, ending):
    parent = Machine("parent")

    @parent.state
    async def adopt() -> int:
        return await child(echo, 5, id="contested")

    runtime = await start(echo, parent)
    async with asyncio.timeout(8):
        await (transaction := db.transaction()).start()
        await runtime.start(echo, 5, id="contested", connection=db)
        run = await runtime.start(parent)
        for n in range(20):
            await (other := await runtime.start(echo, n)).signal(number, 1)
            assert await other.result() == n + 1
        await getattr(transaction, ending)()
        store = (await runtime.connection()).store
        await eventually(lambda: store.watched_by(run.id))
        await (await runtime.get("contested")).signal(number, 1)
        assert await run.result() == 6


async def test_a_signal_committed_after_a_release_wakes_the_run(join, db):
    store = await join()
    a = await own(store, "a")
    async with db.transaction():
        await land(store.within(db), send("a", b"1", "k"), send("a", b"2", "k"))
        await land(store, append(a, status="waiting", release=True))
        assert await claim(store) == []
    assert ((await row(store, "a")).due, bodies(await store.inbox("a", 9))) == (0, [b"1"])
    await land(store, send("a", b"3", "k"))
    work = await poll(store)
    assert (len(work.claimed), bodies(work.mail)) == (1, [b"1"])


async def test_a_signal_to_a_run_purged_meanwhile_is_dropped(join, db, schema):
    store = await join()
    await own(store, "a")
    async with db.transaction():
        await land(store.within(db), send("a"))
        await release(store, "a", "completed")
        assert await store.purge(NOW, 100)
    await poll(store)
    assert (
        await db.fetchval(
            f"select count(*) from (select from {schema}.arrivals union all select from {schema}.inbox) x"
        )
        == 0
    )


async def test_workers_are_hinted_when_the_transaction_ends(join, db):
    heard = []
    await join(hint=lambda: heard.append("theirs"))
    store = await join(hint=lambda: heard.append("ours"), follow_seconds=60)
    async with db.transaction():
        await land(store.within(db), create("a", due=0.0))
        assert (await store.get(["a"]), heard) == ([], [])
    await eventually(lambda: sorted(heard) == ["ours", "theirs"])


async def test_the_applications_settings_are_left_as_they_were(join, db):
    store, settings = await join(), "select name, setting from pg_settings where name not like 'plpgsql.%'"
    async with db.transaction():
        before = await db.fetch(settings)
        await land(store.within(db), create("a"), send("a"))
        assert await db.fetch(settings) == before


async def test_it_works_through_pgbouncer(postgres, pgbouncer, url, start, connect):
    runtime = await start(echo, store=pgbouncer.through(url))
    db = await connect(pgbouncer.through(postgres.dsn), statement_cache_size=0)
    async with db.transaction():
        runs = [await runtime.start(echo, n, connection=db) for n in range(30)]
    await asyncio.gather(*(run.signal(number, 1) for run in runs))
    assert await asyncio.gather(*(run.result() for run in runs)) == list(range(1, 31))


async def test_a_wrong_connection_is_explained(postgres, url, connect):
    import psycopg

    async with Client(url) as client:
        with psycopg.connect(postgres.dsn) as blocking, pytest.raises(UsageError, match=r"not psycopg\.Connection"):
            await client.start(echo, 1, connection=blocking)
        elsewhere = await connect(postgres.dsn.removesuffix("postgres") + "template1")
        with pytest.raises(StoreError, match="the store's own database"):
            await client.start(echo, 1, connection=elsewhere)


async def test_signals_keep_their_order_across_transactions_whatever_their_times(join, db):
    store, client = await join(), await join(None)
    await own(store, "a")
    await land(client, send("a", b"1", at=NOW + 60), send("a", b"delayed", at=NOW - 1, delayed=True))
    for body, at in (b"2", NOW + 30), (b"3", NOW - 30), (b"4", NOW):
        await land(client.within(db), send("a", body, at=at))
    undelivered = await store.inbox("a", 10)
    assert bodies(undelivered) == [b"1", b"2", b"3", b"delayed", b"4"]
    assert await store.inbox("a", 1) == undelivered[:1]
    assert (await poll(store)).mail == undelivered == await store.inbox("a", 10)

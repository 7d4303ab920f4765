"""Opening a store: schemas, formats, and errors that keep the password to themselves."""

import asyncio
import sys
import threading
import traceback
from urllib.parse import quote

import pytest

from asyncflow.errors import StoreError
from asyncflow.stores import from_url
from tests.stores.operations import claim, create, land, row
from tests.support.postgres import free_port

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])

CONTENTS = """select array(select (oid, xmin)::text from pg_class order by oid),
    array(select (oid, xmin)::text from pg_proc order by oid), array(select oid from pg_namespace order by oid)"""


def keeps_secret(refusal, secret):
    error = refusal.value
    return error.__context__ is None and secret not in "".join(traceback.format_exception(error)) + repr(error)


async def test_the_default_schema_is_asyncflow(postgres, join, db):
    store = await join(url=postgres.dsn.replace("postgresql://", "postgres://") + "?application_name=shop")
    await land(store, create("a"))
    assert await db.fetchval("select id from asyncflow.runs") == "a"
    assert await db.fetchval("select count(*) from pg_stat_activity where application_name = 'shop'") in range(3, 7)
    await store.close()
    await db.execute("drop schema asyncflow cascade")


async def test_schemas_are_apart_whatever_their_names(postgres, join, db):
    for name in 'x"; drop schema public; --', "Mixed Case, é", "$$ 100%s 'a' \\":
        store = await join(url=f"{postgres.dsn}?schema={quote('_' + name)}")
        await land(store, create("a", due=0.0))
        assert await claim(store) == ["a"]
        assert await db.fetchval("select true from pg_namespace where nspname = $1", "_" + name)


async def test_workers_that_start_together_make_one_schema(join):
    stores = await asyncio.gather(*(join(None) for _ in range(8)))
    await land(stores[0], create("a"))
    assert [(await row(store, "a")).id for store in stores] == ["a"] * 8


async def test_a_newer_format_is_refused_untouched(join, db, schema):
    await (await join(None)).close()
    await db.execute(f"update {schema}.format set version = 99")
    before = await db.fetch(CONTENTS)
    with pytest.raises(StoreError, match=r"format 99.*upgrade asyncflow"):
        await join()
    assert await db.fetch(CONTENTS) == before
    assert await db.fetchval(f"select version + (select count(*) from {schema}.workers) from {schema}.format") == 99


async def test_somebody_elses_schema_is_refused_untouched(join, db, schema):
    await db.execute(f"create schema {schema}; create table {schema}.format(name text)")
    before = await db.fetch(CONTENTS)
    with pytest.raises(StoreError, match="a schema of its own"):
        await join()
    assert await db.fetch(CONTENTS) == before


async def test_without_create_nothing_is_created(join, db):
    before = await db.fetch(CONTENTS)
    with pytest.raises(StoreError, match="there is no asyncflow store"):
        await join(None, create=False)
    assert await db.fetch(CONTENTS) == before
    await join(None)
    await join(None, create=False)


async def test_the_documented_privileges_are_enough(postgres, url, join, db, schema):
    owner, user = f"{schema}_owner", f"{schema}_user"
    for role in owner, user:
        await db.execute(f"create role {role} login password '{postgres.password}'")
    owners, users = (url.replace(f"//{postgres.user}:", f"//{role}:") for role in (owner, user))
    with pytest.raises(StoreError, match="permission denied"):
        await join(url=owners)
    await db.execute(f"create schema {schema} authorization {owner}")
    await join(url=owners)
    await db.execute(f"grant usage on schema {schema} to {user}")
    await db.execute(f"grant select, insert, update, delete on all tables in schema {schema} to {user}")
    store = await join(url=users)
    await land(store, create("a", due=0.0))
    assert await claim(store) == ["a"]


async def test_a_stricter_default_isolation_is_overridden_or_refused(postgres, pgbouncer, url, join, db, schema):
    await db.execute(f"create database {schema}")
    await db.execute(f"alter database {schema} set default_transaction_isolation = serializable")
    url = url.replace("/postgres?", f"/{schema}?")
    async with (await join(url=url))._writer.borrow() as session:
        assert await session.connection.fetchval("show transaction_isolation") == "read committed"
    with pytest.raises(StoreError, match="ALTER ROLE"):
        await join(url=pgbouncer.through(url))


@pytest.mark.parametrize(
    "url, why",
    [
        ("{user}:{password}@127.0.0.1:{closed}/postgres", "127.0.0.1"),
        ("{user}:not-{password}@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("{user}@127.0.0.1:{port}/postgres?password=not-{password}", "password authentication failed"),
        ("{user}:{password}@127.0.0.1:{port}/missing", '"missing" does not exist'),
        ("{user}:{password}@127.0.0.1:{port}/postgres?sslmode=maybe", "sslmode"),
        ("{user}:{password}@127.0.0.1:{port}/postgres?timezone={password}", "invalid value"),
    ],
)
async def test_a_failure_to_connect_is_explained_without_the_password(postgres, url, why, caplog):
    caplog.set_level("DEBUG")
    parts = {"user": postgres.user, "password": postgres.password, "port": postgres.port, "closed": free_port()}
    store, threads = from_url("postgresql://" + url.format(**parts)), threading.enumerate()
    with pytest.raises(StoreError, match=why) as refusal:
        await store.open(60.0, lambda: None)
    assert keeps_secret(refusal, postgres.password)
    assert postgres.password not in caplog.text + repr(store) + repr(vars(store))
    assert (asyncio.all_tasks(), threading.enumerate()) == ({asyncio.current_task()}, threads)


@pytest.mark.parametrize(
    "rest",
    [
        *("u:hunter2/x@h/d", "u:1/hunter2@h/d", "u:x@hunter2@h/d", "u:hunter2#@h/d", "u:1?a=hunter2@h", "u:hunter2"),
        *("u:[hunter2]@h/d", "h/d?password=x&hunter2", "u:hunter2@h/d?schema=", "u:hunter2@h/d?schema=pg_x"),
        *("u:hunter2@h/d?schema=" + "x" * 64, "u:hunter2@h/d?schema=a%00", "u:hunter2@h/d?connect_timeout=soon"),
    ],
)
async def test_a_malformed_url_is_refused_without_the_password(postgres, rest):
    with pytest.raises(StoreError) as refusal:
        from_url(f"postgresql://{rest}")
    assert keeps_secret(refusal, "hunter2")


async def test_a_missing_driver_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(StoreError, match=r'pip install "\.\[postgres\]"'):
        from_url("postgresql://localhost/shop")

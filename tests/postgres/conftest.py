import contextlib
import os

import pytest

from asyncflow.stores import from_url
from tests.support.postgres import PgBouncer, pgbouncer_available, tuned


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    if reason := pgbouncer_available():
        (pytest.fail if os.environ.get("ASYNCFLOW_TEST_NO_SKIP") else pytest.skip)(reason)
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture
def url(postgres):
    return postgres.url()


@pytest.fixture
def schema(url):
    return url.rpartition("=")[2]


@pytest.fixture
def store(url):
    return lambda: url


@pytest.fixture
async def join(url):
    """Opens a bare store: a worker, or with `lease=None` a client."""
    async with contextlib.AsyncExitStack() as stack:

        async def join(lease=60.0, hint=lambda: None, url=url, create=True, **tuning):
            store = tuned(url, **tuning) if tuning else from_url(url, create)
            await store.open(lease, hint)
            stack.push_async_callback(store.close)
            return store

        yield join


@pytest.fixture
async def connect(postgres):
    """Opens a connection of the application's own."""
    import asyncpg

    async with contextlib.AsyncExitStack() as stack:

        async def connect(dsn=postgres.dsn, **options):
            connection = await asyncpg.connect(dsn, **options)
            stack.push_async_callback(connection.close)
            return connection

        yield connect


@pytest.fixture
async def db(connect):
    return await connect()

import contextlib

import pytest

from asyncflow.stores import from_url
from asyncflow.stores.memory import Memory, MemoryStore
from tests.postgres.conftest import pgbouncer  # noqa: F401


@pytest.fixture(params=["memory", "sqlite", "postgres", "pgbouncer"])
def backend(request):
    return request.param


@pytest.fixture
def make(backend, request, tmp_path):
    """Gives unopened stores that share one database."""
    if backend == "memory":
        memory = Memory()
        return lambda: MemoryStore(memory)
    url = f"sqlite:///{tmp_path}/store.db" if backend == "sqlite" else request.getfixturevalue("postgres").url()
    if backend == "pgbouncer":
        url = request.getfixturevalue("pgbouncer").through(url)
    return lambda: from_url(url)


@pytest.fixture
async def join(make):
    """Opens a store: a worker, or with `lease=None` a client."""
    async with contextlib.AsyncExitStack() as stack:

        async def join(lease=60.0, hint=lambda: None):
            store = make()
            await store.open(lease, hint)
            stack.push_async_callback(store.close)
            return store

        yield join


@pytest.fixture
async def store(join):
    return await join()

"""A ledger that is written through each driver. Run as a module, this is a worker process that hosts them all."""

import asyncio
import contextlib
import sys

from asyncflow import Machine, Runtime, current, fork

DRIVERS = ["asyncpg", "psycopg", "sqlalchemy session", "sqlalchemy connection"]


class Database:
    """The application's side. `begin` is for `transaction=`, and `bare` gives a connection with no transaction."""

    def __init__(self, driver, dsn):
        self.driver, self._dsn = driver, dsn

    async def __aenter__(self):
        if self.driver == "asyncpg":
            import asyncpg

            self._pool = await asyncpg.create_pool(self._dsn, min_size=0, max_size=4)
        elif self.driver != "psycopg":
            from sqlalchemy.ext.asyncio import create_async_engine

            dialect = "asyncpg" if self.driver.endswith("session") else "psycopg"
            self.engine = create_async_engine(self._dsn.replace("://", f"+{dialect}://"), pool_size=4, max_overflow=0)
        return self

    async def __aexit__(self, *_):
        if self.driver != "psycopg":
            await (self._pool.close() if self.driver == "asyncpg" else self.engine.dispose())

    def begin(self):
        if self.driver.endswith("session"):
            from sqlalchemy.ext.asyncio import async_sessionmaker

            return async_sessionmaker(self.engine).begin()
        return self.engine.begin() if self.driver.startswith("sqlalchemy") else self._begin()

    @contextlib.asynccontextmanager
    async def _begin(self):
        async with self.bare() as connection, connection.transaction():
            yield connection

    @contextlib.asynccontextmanager
    async def bare(self):
        if self.driver == "asyncpg":
            block = self._pool.acquire()
        elif self.driver == "psycopg":
            import psycopg

            block = await psycopg.AsyncConnection.connect(self._dsn, autocommit=True)
        else:
            block = self.engine.execution_options(isolation_level="AUTOCOMMIT").begin()
        async with block as connection:
            yield connection

    async def execute(self, sql):
        if self.driver.startswith("sqlalchemy"):
            sql = sys.modules["sqlalchemy"].text(sql)
        await current().connection.execute(sql)


def ledger(database):
    machine = Machine(database.driver)

    @machine.task(transaction=database.begin, limit=3)
    async def credit(n: int) -> int:
        await database.execute(f"insert into ledger values ('{current().run_id}', {n})")
        await asyncio.sleep(0.005)
        return n

    @machine.state
    async def credit_all(count: int) -> int:
        return sum([sum(await fork(credit, range(n, n + 5))) for n in range(0, count, 5)])

    return machine


async def serve(url):
    async with contextlib.AsyncExitStack() as stack:
        databases = [await stack.enter_async_context(Database(each, url.partition("?")[0])) for each in DRIVERS]
        async with Runtime(*map(ledger, databases), store=url, lease=0.3, grace=0):
            await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))

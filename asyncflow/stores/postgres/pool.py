"""A few connections, made when needed and dropped at the first doubt.

- A call is one statement outside any transaction block, so it works through a transaction pooler.
- Nothing here waits for the server without a deadline, and closing does not wait for it at all.
  The driver's own pool does both, to reset or cancel on a connection that it means to keep.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import asyncpg

from asyncflow.errors import StoreError
from asyncflow.stores.postgres.address import Address, Host, explain
from asyncflow.waiting import Slots

_WATCH_SECONDS = 1.0
_HEAD_START = 0.25
"""Seconds before the next host is tried as well. Waiting out a silent one would take longer than a lease allows."""
_SESSION = "select pg_backend_pid(), current_setting('default_transaction_isolation')"
_LOST = (OSError, asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError, asyncpg.InterfaceError)


class Session:
    """One connection. It is `direct` if no pooler stands between, so that the server remembers things for it."""

    direct = False

    def __init__(self, connection: asyncpg.Connection[Any], address: Address) -> None:
        self.connection, self._address = connection, address
        self._prepared: dict[str, asyncpg.prepared_stmt.PreparedStatement[Any]] = {}
        self._loop = asyncio.get_running_loop()
        self._deadline: float | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._overdue = False

    async def set_up(self) -> None:
        [(pid, isolation)] = await self.connection.fetch(_SESSION)
        # A pooler makes up the process id that it greets a client with.
        self.direct = pid == self.connection.get_server_pid()
        if isolation != "read committed":
            if not self.direct:
                raise StoreError(
                    f"PostgreSQL at {self._address.place} starts transactions as {isolation}, which cannot be changed "
                    "through a pooler; run ALTER ROLE ... SET default_transaction_isolation = 'read committed'"
                )
            await self.connection.execute("set default_transaction_isolation = 'read committed'")

    async def call(self, function: str, args: tuple[object, ...], patience: float) -> list[Any]:
        """One timer watches over call after call, as setting one for each would add a tenth to a commit."""
        self._deadline = self._loop.time() + patience
        if self._watchdog is None:
            self._watch()
        try:
            if not self.direct:
                return await self.connection.fetch(self._address.statement(function, len(args)), *args)
            if function not in self._prepared:
                # With no name of ours and its cache off, the driver would have the server parse it for every call.
                statement = self._address.statement(function, len(args))
                self._prepared[function] = await self.connection.prepare(statement, name=function)
            return await self._prepared[function].fetch(*args)
        except Exception:
            if self._overdue:
                raise TimeoutError from None
            raise
        finally:
            self._deadline = None

    def _watch(self) -> None:
        self._watchdog = None
        if self._deadline is None:
            return
        if (left := self._deadline - self._loop.time()) > 0:
            # In the context of a state that reads the store, it would keep that state's run from parking.
            self._watchdog = self._loop.call_later(
                min(left, _WATCH_SECONDS), self._watch, context=contextvars.Context()
            )
        else:
            self._overdue = True
            self.drop()

    def drop(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self.connection.terminate()


class Pool:
    def __init__(self, address: Address, size: int, greet: Callable[[Session], Awaitable[None]] | None = None) -> None:
        self._address, self._greet = address, greet
        self._turns = Slots(size)
        self._idle: list[Session] = []
        self._sessions: set[Session] = set()
        self._patience: dict[str, float] = {}
        self._closed = False

    async def call(self, function: str, *args: object, repeatable: bool = False) -> list[Any]:
        """The rows that a function of the store gives. If `repeatable`, a connection gone stale costs no error."""
        async with self._turns:
            while True:
                session, reused = None, bool(self._idle)
                patience = self._patience.get(function, self._address.tuning.answer_seconds)
                try:
                    session = await self._take()
                    rows = await session.call(function, args, patience)
                except asyncpg.TransactionRollbackError:  # a deadlock, so nothing was done
                    self._drop(session)
                    continue
                except StoreError:
                    raise
                except Exception as error:
                    self._drop(session, *self._idle)
                    if isinstance(error, TimeoutError) and session is not None:
                        self._patience[function] = 2 * patience
                    elif repeatable and reused and isinstance(error, _LOST):
                        continue
                    failure = self._address.failure(error)
                except BaseException:
                    self._drop(session)
                    raise
                else:
                    self._patience.pop(function, None)
                    self._idle.append(session)
                    return rows
                raise failure

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Session]:
        """For more than one statement. The borrower sets the deadline, and the driver's errors come out as they are."""
        async with self._turns:
            session = await self._take()
            try:
                yield session
            except BaseException:
                self._drop(session)
                raise
            self._idle.append(session)

    async def _take(self) -> Session:
        while self._idle:
            session = self._idle.pop()
            if not session.connection.is_closed():
                return session
            self._drop(session)
        self._check_open()
        hosts = self._address.hosts
        return await (self._connect(hosts[0]) if len(hosts) == 1 else self._connect_to_any(hosts))

    async def _connect_to_any(self, hosts: list[Host]) -> Session:
        tries: dict[asyncio.Task[Session], Host] = {}
        winner = None
        try:
            while winner is None:
                if hosts:
                    tries[asyncio.create_task(self._connect(hosts[0]))] = hosts[0]
                    del hosts[0]
                elif all(each.done() for each in tries):
                    self._check_open()
                    whys = [f"{host.name}: {explain(why)}" for each, host in tries.items() if (why := each.exception())]
                    raise ConnectionError("; ".join(whys))
                if pending := [each for each in tries if not each.done()]:
                    await asyncio.wait(pending, timeout=_HEAD_START if hosts else None, return_when="FIRST_COMPLETED")
                winner = next((each for each in tries if each.done() and not each.exception()), None)
        finally:
            for loser in tries.keys() - {winner}:
                loser.cancel()
                loser.add_done_callback(self._discard)
        self._address.prefer(tries[winner])
        return winner.result()

    def _discard(self, loser: asyncio.Task[Session]) -> None:
        if not (loser.cancelled() or loser.exception()):
            self._drop(loser.result())

    async def _connect(self, host: Host) -> Session:
        async with asyncio.timeout(self._address.connect_seconds):
            connection = await asyncpg.connect(host.dsn, statement_cache_size=0)
            self._sessions.add(session := Session(connection, self._address))
            try:
                self._check_open()
                await session.set_up()
                if self._greet is not None:
                    await self._greet(session)
            except BaseException:
                self._drop(session)
                raise
        return session

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError(f"the store at {self._address.place} is closed")

    def _drop(self, *sessions: Session | None) -> None:
        for session in filter(None, sessions):
            session.drop()
            self._sessions.discard(session)
        self._idle = [session for session in self._idle if session in self._sessions]

    async def close(self) -> None:
        self._closed = True
        self._drop(*self._sessions)
        await asyncio.sleep(0)  # the loop closes the sockets on its next turn

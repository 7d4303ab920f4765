"""A store in one PostgreSQL schema, shared by any number of machines. Its SQL is in `sql/`, as functions."""

import asyncio
import contextlib
import itertools
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from asyncflow.errors import StoreError
from asyncflow.stores.postgres import schema, wire
from asyncflow.stores.postgres.address import Address
from asyncflow.stores.postgres.enlisting import Enlisted
from asyncflow.stores.postgres.hints import Hints
from asyncflow.stores.postgres.lease import Lease
from asyncflow.stores.postgres.oversight import PostgresOversight
from asyncflow.stores.postgres.pool import Pool
from asyncflow.stores.postgres.receipts import PostgresReceipts
from asyncflow.stores.postgres.schema import FORMAT
from asyncflow.stores.protocol import (
    ENDED,
    MAIL_BYTES,
    MAIL_LIMIT,
    READ_BYTES,
    SHORT_BATCH,
    SHORT_HISTORY,
    UNLISTED,
    Append,
    Batch,
    Checkpoint,
    Create,
    Entry,
    Mail,
    Operation,
    Outdated,
    Poll,
    Row,
    Status,
    Work,
)
from asyncflow.stores.turns import MOST_NAMED, Bound, Queueing, Ticket
from asyncflow.tuning import DEFAULT, Tuning

_READERS = 3
_MIGRATING_SECONDS = 60.0
_LEAVING_SECONDS = 0.5


def _concerns_others(op: Operation) -> bool:
    if isinstance(op, Append):
        if op.entries or op.successor:
            return True
        return op.turns is not None or (not op.local if op.status in ENDED else op.release)
    return not (isinstance(op, Create) and op.owned)


class PostgresStore:
    """Commits and polls have a connection of their own, so they never wait behind reads."""

    overlaps = True
    _writer: Pool
    _readers: Pool
    _hints: Hints
    _speaks: tuple[int, ...]
    _machines: Collection[str] = ()
    _leftovers = _enrolled = False
    _heard = 0
    """The number of the last grant that its polls have looked at."""

    def __init__(self, url: str, create: bool = True, tuning: Tuning = DEFAULT) -> None:
        self._address, self._create = Address.parse(url, tuning), create
        self._lease: Lease | None = None
        self._open = False
        self._last_failure = -math.inf
        self._versions = itertools.count()

    async def open(self, lease: float | None, hint: Callable[[], None]) -> None:
        await self._open_as(lease, hint, self._create, True)

    async def open_to_read(self) -> None:
        await self._open_as(None, lambda: None, False, False)

    async def _open_as(self, lease: float | None, hint: Callable[[], None], create: bool, migrate: bool) -> None:
        self._worker = secrets.token_hex(8)
        self._writer, self._readers = Pool(self._address, 1), Pool(self._address, _READERS)
        self._hints = Hints(self._address, self._worker, hint)
        self._open, self._machines, self._leftovers, self._heard = True, (), False, 0
        try:
            # Before format 3 the reads were the same, but were not told the caller's format.
            self._speaks = (FORMAT,) if await self._prepare(create, migrate) >= 3 else ()
            if migrate:
                await self._hints.start()
            if lease is not None:
                self._lease = Lease(self._address, self._worker, lease)
                await self._lease.begin()
        except BaseException:
            await self.close()
            raise

    async def _prepare(self, create: bool, migrate: bool) -> int:
        try:
            async with self._writer.borrow() as session, asyncio.timeout(_MIGRATING_SECONDS):
                return await schema.prepare(session.connection, self._address, create, migrate)
        except StoreError:
            raise
        except Exception as error:
            failure = self._address.failure(error)
        raise failure

    async def enrol(self, machines: Collection[str], leftovers: bool, about: str = "{}") -> None:
        self._machines, self._leftovers, self._about, self._enrolled = machines, leftovers, about, False
        [(known,)] = await self._writer.call("enrol", FORMAT, self._worker, list(machines), repeatable=True)
        if known:
            await self._writer.call("introduce", FORMAT, self._worker, about, repeatable=True)
            await self._writer.call("offer_again", FORMAT, list(machines), repeatable=True)
            self._enrolled = True

    async def define(self, bounds: Collection[Bound]) -> None:
        await self._writer.call("define", FORMAT, wire.as_json(list(bounds)), repeatable=True)

    async def close(self) -> None:
        if not self._open:
            return
        lease, self._lease, self._open = self._lease, None, False
        async with contextlib.AsyncExitStack() as stack:
            for part in (self._writer, self._readers, self._hints):
                stack.push_async_callback(part.close)
            if lease is not None:
                await lease.end()
            # If the server cannot be told, the lease runs out instead.
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_LEAVING_SECONDS):
                    if lease is not None:
                        await self._writer.call("leave", FORMAT, self._worker, repeatable=True)
                        self._hints.send()
                    await self._hints.flush()

    def oversight(self) -> PostgresOversight:
        return PostgresOversight(self._ask, self._hints.send)

    def receipts(self) -> PostgresReceipts:
        return PostgresReceipts(self.within, self._ask)

    def within(self, connection: object) -> Enlisted:
        return Enlisted(connection, self._address, self._hints.send_after)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """What keeps this worker from the database may be keeping the others from renewing their leases."""
        try:
            yield
        except StoreError:
            self._last_failure = time.monotonic()
            raise

    def renew(self) -> None:
        if (lease := self._lease) is not None:
            with self._noting_failure():
                lease.renew()

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        lone = wire.lone_call(operations[0], self._worker, now) if len(operations) == 1 else None
        if lone is not None and (await self._writer.call(*lone))[0][0]:
            verdicts = [True]
        else:
            [(accepted,)] = await self._writer.call("commit_group", FORMAT, self._worker, now, *wire.pack(operations))
            verdicts = wire.verdicts(accepted, operations)
        if any(map(_concerns_others, operations)):
            self._hints.send()
        return verdicts

    async def poll(self, poll: Poll) -> Work:
        with self._noting_failure():
            if self._machines and not self._enrolled:  # it was taken for dead
                await self.enrol(self._machines, self._leftovers, self._about)
            [found] = await self._writer.call(
                "poll",
                FORMAT,
                self._worker,
                poll.now,
                list(poll.machines),
                [str(most) for most in poll.machines.values()],
                poll.room,
                self._leftovers,
                list(poll.ordered),
                None if poll.holding is None else wire.as_json(dict.fromkeys(poll.holding)),
                time.monotonic() - self._last_failure,
            )
        claimed, has_mail, undelivered, next_due, self._enrolled, next_grant, last_grant, served = found
        self._heard = self._heard if poll.holding is None else 0
        if served:
            self._hints.send()
        rows = wire.claimed_rows(claimed)
        histories: dict[str, list[Batch]] = defaultdict(list)
        mail: list[Mail] = []
        tickets: list[Ticket] = []
        if has_mail or (last_grant or 0) > self._heard:  # true after any claim, as a claimed run is still due
            short = [row.id for row in rows if row.seq <= SHORT_HISTORY]
            ticketed = None if last_grant is None else [row.id for row in rows], self._heard, last_grant
            fetched = await self._writer.call(
                "fetch_work", FORMAT, self._worker, poll.now, short, SHORT_BATCH, MAIL_LIMIT, MAIL_BYTES, *ticketed
            )
            self._heard = max(self._heard, last_grant or 0)
            for id, run, at, body, sender, seq, count in fetched:
                if run is None:
                    tickets = wire.tickets(sender)
                elif id is None:
                    histories[run].append(Batch(seq, count, at, body))
                else:
                    mail.append(Mail(id, run, at, body, sender))
        if more := len(mail) > MAIL_LIMIT or sum([len(each.body) for each in mail[:-1]]) > MAIL_BYTES:
            mail.pop()
        return Work(
            [(row, histories[row.id]) for row in rows], mail, more or undelivered, next_due, tickets, next_grant
        )

    async def seize(self, id: str, until: float) -> Row | None:
        return next(iter(wire.rows_of(await self._ask("seize", id, until))), None)

    async def purge(self, before: float, limit: int) -> bool:
        [(more,)] = await self._ask("purge", before, limit)
        return bool(more)

    async def version(self) -> int:
        """Finding out would cost as much as the look that it might spare."""
        return next(self._versions)

    async def _ask(self, function: str, *args: object) -> list[Any]:
        try:
            return await self._readers.call(function, *self._speaks, *args, repeatable=True)
        except StoreError as error:
            if str(error).endswith("; upgrade asyncflow"):
                raise Outdated(*error.args) from None
            raise

    async def has_other_taker(self, id: str) -> bool:
        [(found,)] = await self._ask("has_other_taker", id, self._worker)
        return bool(found)

    async def get(self, ids: Collection[str]) -> list[Row]:
        return wire.rows_of(await self._ask("get_runs", list(ids)))

    async def newest(self, name: str) -> Row | None:
        return next(iter(wire.rows_of(await self._ask("newest", name))), None)

    async def entries(self, space: str, keys: Collection[str] | None) -> list[Entry]:
        return [Entry(*row) for row in await self._ask("read_entries", space, None if keys is None else list(keys))]

    async def watched_by(self, id: str) -> list[Row]:
        return wire.rows_of(await self._ask("watched_by", id))

    async def scan(self, machine: str | None, status: Status | None, before: int | None, limit: int) -> list[Row]:
        return wire.rows_of(await self._ask("scan", machine, status, before, limit, UNLISTED))

    async def read(self, id: str, seq: int, limit: int, reverse: bool) -> list[Batch]:
        return [Batch(*row) for row in await self._ask("read_history", id, seq, limit, reverse, READ_BYTES)]

    async def inbox(self, id: str, limit: int) -> list[Mail]:
        return [Mail(*row) for row in await self._ask("unread", id, limit)]

    async def queueing(self, id: str) -> list[Queueing]:
        return [Queueing(*row) for row in await self._ask("queueing", id, MOST_NAMED)]

    async def checkpoint(self, id: str) -> Checkpoint | None:
        pieces = await self._ask("read_checkpoint", id)
        return Checkpoint(pieces[0][0], [body for _, body in pieces]) if pieces else None

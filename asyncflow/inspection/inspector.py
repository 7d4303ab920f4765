"""Reads runs through a client, and remembers the last few so that looking again costs only what is new."""

import asyncio
import functools
from typing import Any

import attrs

from asyncflow.client.client import Client
from asyncflow.client.connection import Connection
from asyncflow.client.description import MOST_STATES, describe, status_now
from asyncflow.client.run import result_of
from asyncflow.core.names import INPUT, check_name
from asyncflow.core.state import JOIN, OPEN
from asyncflow.history.reader import DamagedHistory
from asyncflow.history.restore import from_checkpoint
from asyncflow.inspection.digest import Digest
from asyncflow.inspection.graph import Step, step_of
from asyncflow.inspection.report import Report, report_of
from asyncflow.inspection.text import preview
from asyncflow.stores.protocol import Row, Status

REMEMBERED = 8
_RESULT_CHARACTERS = 4000


@attrs.define
class _Memory:
    lock: asyncio.Lock = attrs.Factory(asyncio.Lock)
    created: float | None = None
    digest: Digest | None = None
    report: Report | None = None
    basis: object = None
    """What `report` was made from."""


class Inspector:
    def __init__(self, client: Client) -> None:
        self._connect = client.connection
        self._memory = functools.lru_cache(REMEMBERED)(lambda id: _Memory())

    async def runs(self, machine: str | None, status: Status | None, before: int | None, limit: int) -> list[Row]:
        machine = machine and check_name(machine, "a machine's name")
        return await (await self._connect()).store.scan(machine, status, before, limit)

    async def row(self, id: str) -> Row:
        return await (await self._connect()).row(check_name(id, "a run's id"))

    async def report(self, id: str) -> Report:
        connection, memory = await self._connect(), self._memory(id)
        async with memory.lock:
            row, now = await self.row(id), connection.clock.time()
            unread = await connection.store.inbox(id, MOST_STATES)
            plan, codec = await connection.sole_plan(row), connection.codec
            blocked = await connection.blocked_beneath(row)
            basis = row, status_now(row, now), [mail.id for mail in unread], plan, blocked
            if memory.report is None or memory.basis != basis:
                digest = await _digest(connection, memory, row)
                value = await self.result(id)
                result = preview(value, _RESULT_CHARACTERS, indent=True) if row.status == "completed" else None

                def make() -> Report:
                    return report_of(
                        digest, describe(row, digest.state, unread, plan, now, blocked), result, codec, now
                    )

                # This looks at every state, and the loop may be a runtime's.
                memory.report, memory.basis = await asyncio.to_thread(make), basis
            return memory.report

    async def values(self, id: str) -> dict[str, Any]:
        """The input, the latest progress and the result in full, as plain data. A report has them as short text."""
        connection, memory = await self._connect(), self._memory(id)
        async with memory.lock:
            digest = await _digest(connection, memory, await self.row(id))
            first = digest.state.first.get(INPUT)
            stored = {"input": first and first.value, "progress": digest.progress}
        values = {name: data and connection.codec.plain(data) for name, data in stored.items()}
        return values | {"result": await self.result(id)}

    async def result(self, id: str) -> Any:
        """As plain data, and None until the run has completed."""
        connection, row = await self._connect(), await self.row(id)
        closed = await connection.ending(row) if row.status == "completed" else None
        return closed and result_of(closed, None, connection.codec)

    async def open_forks(self, id: str) -> list[Step]:
        connection, memory = await self._connect(), self._memory(id)
        async with memory.lock:
            digest = await _digest(connection, memory, await self.row(id))
            forks = [node for node in digest.all_steps() if node.kind == JOIN and node.status == OPEN]
            return [step_of(digest, node, connection.clock.time()) for node in forks]


async def _digest(connection: Connection, memory: _Memory, row: Row) -> Digest:
    if memory.digest is None or memory.created != row.created:  # a purged run's id can be used again
        checkpoint = await connection.store.checkpoint(row.id) if row.seq > connection.tuning.long_history else None
        memory.digest, memory.created = Digest(await from_checkpoint(checkpoint)), row.created
    try:
        await memory.digest.catch_up(connection.reader(row.id), row.seq)
    except DamagedHistory:
        # A run that is blocked by damage says so in its reason, and what comes before the damage is worth seeing.
        if row.status != "blocked":
            raise
    return memory.digest

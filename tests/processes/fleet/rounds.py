"""Storms, each followed by a calm in which everything must end. A lost wake-up cannot hide behind the next kill."""

import asyncio
import random
import time

import asyncpg

from asyncflow import Client
from tests.processes.fleet.chaos import Chaos
from tests.processes.fleet.ledger import Audit, Ledger
from tests.processes.fleet.remains import left_in_logs, left_in_store
from tests.processes.fleet.users import Users
from tests.support.postgres import Postgres

_STORM, _PATIENCE = 15, 40


async def _settle(server, patience):
    db = await asyncpg.connect(server.dsn, server_settings={"search_path": "asyncflow"})
    deadline = time.monotonic() + patience
    while (left := await left_in_store(db)) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    await db.close()
    return left


async def _round(chaos, users, server, seconds):
    async def storm():
        await chaos.storm(seconds)
        calm.reschedule(asyncio.get_running_loop().time() + _PATIENCE)

    try:
        async with asyncio.timeout(seconds + 2 * _PATIENCE) as calm:
            await users.work(storm())
    except TimeoutError:
        return ["the users' work did not end", *await _settle(server, 0)]
    return await _settle(server, _PATIENCE / 2)


async def soak(folder, seconds):
    """Gives the broken promises."""
    chance, ledger, end, faults = random.Random(), Ledger(folder / "ledger"), time.monotonic() + seconds, []
    with Postgres(fsync=False, log_lock_waits="on") as server:
        server.tool("psql", "--command=create table credits(run text, n integer)")
        try:
            async with Chaos(server, server.dsn, folder, ledger, chance) as chaos, Client(chaos.url) as client:
                await chaos.start()
                users = Users(client, server.dsn, ledger, chance)
                while not faults and (left := end - time.monotonic()) > _STORM / 3:
                    faults = await _round(chaos, users, server, min(left, _STORM))
                ledger.write("end", at=time.time())
        finally:
            (folder / "server.log").write_text(server.log())
            server.start()
            (folder / "store.sql").write_bytes(server.tool("pg_dump", "--schema=asyncflow"))
    audit = Audit(ledger.read())
    print(f"PostgreSQL: {dict(chaos.done)}; the ledger has {audit.counts()}")
    logs = [(folder / name).read_text() for name in ("server.log", "workers.log")]
    return faults + audit.faults() + left_in_logs(*logs)

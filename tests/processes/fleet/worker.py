"""`python -m tests.processes.fleet.worker STORE LEDGER RELEASE`"""

import asyncio
import logging
import os
import signal
import sys

import asyncpg

from asyncflow import Runtime
from tests.processes.fleet.flows import MACHINES, SCHEDULES, Release
from tests.processes.fleet.ledger import LEASE, Ledger

RETENTION = 25


async def serve(store, ledger, release):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
    pool = await asyncpg.create_pool(store, min_size=0, max_size=3)
    async with Runtime(
        *MACHINES,
        store=store,
        resources={Ledger: Ledger(ledger), Release: Release(release == "new"), asyncpg.Pool: pool},
        schedules=SCHEDULES,
        lease=LEASE,
        retention=RETENTION,
        # Workers differ, so that both sides of each of these bounds are met.
        grace=[0, 0.5][os.getpid() // 7 % 2],
        park_after=[0, 0.2, 30][os.getpid() % 3],
        concurrency=[4, 100][os.getpid() // 3 % 2],
    ):
        print("ready", flush=True)
        await stop.wait()
    pool.terminate()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
    asyncio.run(serve(*sys.argv[1:]))

"""`python -m tests.processes.soak [SECONDS] [--store STORE]`: steady work on real processes, under faults.

On SQLite there are three workers, two of them killed over and over. Every run must give the right result and record
each outcome once, and the worker that is never killed must not grow. The soak on PostgreSQL is in `fleet/`.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from asyncflow import Client
from tests.processes.fleet import rounds
from tests.processes.site import Site
from tests.processes.worker import small, wide

OPTIONS = {"retention": 20, "concurrency": 20}


async def soak(site, seconds):
    chance, tally, sizes, end = random.Random(0), Counter(), [], time.monotonic() + seconds
    survivor = psutil.Process((await site.worker(**OPTIONS)).pid)

    async def kill():
        while time.monotonic() < end:
            victim = await site.worker(**OPTIONS)
            await asyncio.sleep(chance.uniform(0.3, 3))
            victim.kill()
            assert victim.communicate()[1] == ""
            tally["kills"] += 1
            sizes.append(survivor.memory_info().rss / 2**20)
            (site.folder / "effects").write_text("")

    async def work(client):
        while time.monotonic() < end:
            width = chance.choice([0, 0, 0, 5, 60])
            run = await (client.start(wide, width) if width else client.start(small, "quick"))
            async with asyncio.timeout(60):
                assert await run.result() == (list(range(3, width + 3)) if width else "quick")
            done = Counter([event.state async for event in run.history() if event.kind == "done"])
            assert set(done.values()) == {1} and len(done) == (4 * width + 2 if width else 2)
            tally.update(runs=1, outcomes=len(done))

    async with Client(site.store) as client:
        await asyncio.gather(kill(), kill(), *[work(client) for _ in range(8)])
    fifth = len(sizes) // 5
    early, late = statistics.median(sizes[fifth : 2 * fifth]), statistics.median(sizes[-fifth:])
    print(f"SQLite: {dict(tally)}; the surviving worker went from {early:.1f} MB to {late:.1f} MB")
    assert late < early * 1.15, "memory is not flat"


def on_sqlite(seconds):
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        asyncio.run(soak(site, seconds))


def on_postgres(seconds):
    folder = Path(tempfile.mkdtemp(prefix="asyncflow-soak-"))
    print(f"if this fails, the ledger, the logs and the tables stay in {folder}", flush=True)
    if faults := asyncio.run(rounds.soak(folder, seconds)):
        sys.exit("\n".join([*faults[:30], f"{len(faults)} fault(s)"]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("seconds", type=float, nargs="?", default=300, help="in all; SQLite gets a quarter")
    parser.add_argument("--store", choices=["sqlite", "postgres"], help="spend them all on this one")
    arguments = parser.parse_args()
    for store, share, run in ("sqlite", 0.25, on_sqlite), ("postgres", 0.75, on_postgres):
        if arguments.store in (None, store):
            run(arguments.seconds * (1 if arguments.store else share))

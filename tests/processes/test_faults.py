"""Real worker processes on one SQLite file, killed, frozen and starved of disk."""

import asyncio
import contextlib
import random
import signal
import sqlite3
from collections import Counter

import psutil
import pytest

from asyncflow import Client, RunCancelled
from tests.processes.site import Site
from tests.processes.worker import desk, small, wide
from tests.support import eventually, kinds, reaches

pytestmark = pytest.mark.asyncio(loop_factories=["asyncio"])


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
async def client(site):
    async with Client(site.store) as client:
        yield client


async def done_states(run):
    return [state for kind, state in await kinds(run) if kind == "done"]


async def test_a_fork_killed_again_and_again_repeats_no_committed_step(site, client):
    run, chance = await client.start(wide, 500), random.Random(1)
    for _ in range(8):
        committed, before = set(await done_states(run)), len(site.effects())
        target = before + chance.randrange(40, 120)
        worker = site.spawn()
        await eventually(lambda target=target: len(site.effects()) > target)
        worker.kill()
        worker.wait()
        assert not committed & {line.split()[0] for line in site.effects()[before:]}
    assert len(committed) > 100 and (await run.describe()).status == "running"
    site.spawn()
    assert await run.result() == list(range(3, 503))
    assert set(Counter(await done_states(run)).values()) == {1}
    assert len(set(site.effects())) == len({line.split()[1] for line in site.effects()}) == 1500
    assert len(list(site.folder.glob("*-worker-*"))) == 1


async def test_a_default_that_was_used_survives_a_kill(site, client):
    run = await client.start(desk.name, {})
    await run.signal("opened", {})
    for _ in range(2):
        assert await asyncio.to_thread(site.spawn().wait) == -signal.SIGKILL
    site.spawn()
    await run.result()
    assert Counter(line.split()[0] for line in site.effects()) == {"input": 3, "signal": 2}
    assert len(set(site.effects())) == 2


async def test_a_live_sibling_keeps_its_run_and_a_dead_one_loses_it_at_once(site, client):
    first = await site.worker()
    run = await client.start(small, "long")
    await eventually(site.effects)
    await site.worker()
    assert await client.run(small, "slow") == "slow"
    assert site.effects().count(f"{run.id} 1") == 1
    (site.folder / "mended").touch()
    first.kill()
    assert await run.result() == "long"


async def test_a_worker_frozen_past_its_lease_writes_nothing_when_it_wakes(site, client):
    frozen = await site.worker(lease=0.5)
    run = await client.start(small, "brief")
    await eventually(site.effects)
    with contextlib.closing(sqlite3.connect(site.folder / "store.db", timeout=10)) as outsider:
        outsider.execute("begin immediate")  # or it might be frozen while it holds the write lock
        frozen.send_signal(signal.SIGSTOP)
    other = await site.worker()
    assert await run.result() == "brief"
    history = await kinds(run)
    other.terminate()
    other.wait()
    frozen.send_signal(signal.SIGCONT)
    assert await client.run(small, "slow") == "slow"
    assert await kinds(run) == history
    assert site.effects().count(f"{run.id} 1") == 2


@pytest.mark.parametrize("how", ["block", "jump"])
async def test_neither_a_blocked_loop_nor_a_jumping_clock_loses_a_lease(site, client, how):
    workers = await asyncio.gather(site.worker(lease=1), site.worker(lease=1))
    assert await client.run(small, how, id="x") == how
    assert site.effects() == ["x 1"]
    for worker in workers:
        worker.terminate()
    logs = "".join(worker.stderr.read() for worker in workers)
    assert ("state 'main/act#0' of run 'x' has blocked the event loop" in logs) == (how == "block")


async def test_sigterm_commits_short_work_and_moves_long_work_at_no_cost_in_attempts(site, client):
    worker = await site.worker(grace=2)
    runs = [await client.start(small, how, id=how) for how in ("long", "brief")]
    await eventually(lambda: len(site.effects()) == 2)
    worker.terminate()
    assert await asyncio.to_thread(worker.wait) == 0
    assert [(await run.describe()).status for run in runs] == ["running", "completed"]
    (site.folder / "mended").touch()
    site.spawn()
    assert await runs[0].result() == "long"
    assert sorted(site.effects()) == ["brief 1", "long 1", "long 1"]


async def test_an_outsider_holding_the_write_lock_surfaces_no_error(site, client):
    workers = await asyncio.gather(site.worker(lease=1), site.worker(lease=1))
    run = await client.start(wide, 200)
    await eventually(site.effects)
    with contextlib.closing(sqlite3.connect(site.folder / "store.db", timeout=10)) as outsider:
        outsider.execute("begin immediate")
        starting = asyncio.create_task(client.run(small, "quick"))
        await asyncio.sleep(5)
        assert not starting.done()
    assert (await starting, await run.result()) == ("quick", list(range(3, 203)))
    assert len(site.effects()) == 601
    for worker in workers:
        worker.terminate()
        assert worker.stderr.read() == ""


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux, to limit another process")
async def test_a_disk_that_fills_and_is_freed_costs_nothing(site, client):
    worker = await site.worker()
    limits = psutil.Process(worker.pid).rlimit
    unlimited = limits(psutil.RLIMIT_FSIZE)
    limits(psutil.RLIMIT_FSIZE, (300_000, unlimited[1]))
    run = await client.start(wide, 200)
    assert "the store failed" in await asyncio.to_thread(worker.stderr.readline)
    assert (await run.describe()).status == "running"
    limits(psutil.RLIMIT_FSIZE, unlimited)
    assert await run.result() == list(range(3, 203))
    assert len(site.effects()) == 600


@pytest.mark.parametrize("remedy", ["retry", "cancel"])
async def test_a_run_that_kills_its_process_is_blocked_and_its_neighbours_finish(site, client, remedy):
    neighbours = [await client.start(small, "slow") for _ in range(3)]
    poison = await client.start(small, "poison")
    neighbours += [await client.start(small, "slow") for _ in range(3)]

    async def blocked():
        if not site.processes or site.processes[-1].poll() is not None:
            site.spawn()
        return (await poison.describe()).status == "blocked"

    await eventually(blocked, 60)
    assert [await run.result() for run in neighbours] == ["slow"] * 6
    assert len(site.processes) <= 8
    site.processes[-1].terminate()
    await site.worker()
    assert await client.run(small, "slow") == "slow"
    assert "died 5 times" in (await reaches(poison, "blocked")).reason
    if remedy == "retry":
        (site.folder / "mended").touch()
        await poison.retry()
        assert await poison.result() == "poison"
    else:
        await poison.cancel(force=True)
        with pytest.raises(RunCancelled):
            await poison.result()

"""`retention=`: finished runs go, and nothing else does."""

import asyncio
import contextlib
import itertools
import sqlite3
from datetime import timedelta

import pytest

from asyncflow import Machine, RunFailed, RunNotFound, Runtime, again, child, current, wait
from asyncflow.stores import from_url
from asyncflow.testing import VirtualClock
from asyncflow.tuning import Tuning
from tests.support import eventually, kinds, reaches

one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])
DAY = timedelta(days=1)

m, parent = Machine("m"), Machine("parent")


@m.state
async def main(mode: str | int) -> str:
    if mode == "wait":
        await wait("go")
    if mode == "fail":
        raise OSError
    return again(mode - 1) if isinstance(mode, int) and mode else current().idempotency_key


@parent.state
async def keeps(id: str) -> str:
    key = await child(m, "end", id=f"child of {id}")
    if id == "failed":
        raise OSError
    await wait("go")
    return key


async def ids(runtime):
    return {info.id async for info in runtime.runs()}


async def purged(runtime, *gone):
    async def are_gone():
        return not await ids(runtime) & set(gone)

    await eventually(are_gone)


async def test_only_finished_runs_that_nothing_needs_are_purged(start):
    runtime = await start(m, parent, clock=(clock := VirtualClock()), retention=DAY, park_after=0)
    runs = {id: await runtime.start(m, mode, id=id) for id, mode in [("live", "wait"), ("cancelled", "wait")]}
    runs |= {mode: await runtime.start(m, mode, id=mode) for mode in ("end", "fail")}
    runs |= {id: await runtime.start(parent, id, id=id) for id in ("waiting", "failed")}
    await runs["cancelled"].cancel()
    for run in runs.values():
        await run.until_waiting()
    key = await (await runtime.get("child of waiting")).result()
    await clock.advance(DAY * 0.9)
    await runtime.run(m, "end", id="young")
    await clock.advance(DAY * 0.2)
    await purged(runtime, "end", "cancelled")
    kept = {"live", "fail", "waiting", "failed", "child of waiting", "child of failed"}
    assert await ids(runtime) == kept | {"young"}
    for call in runs["end"].result(), runs["end"].describe(), kinds(runs["end"]), runtime.get("end"):
        with pytest.raises(RunNotFound):
            await call

    await runs["waiting"].signal("go")
    assert await runs["waiting"].result() == key
    await runs["fail"].retry()
    with pytest.raises(RunFailed):
        await runs["fail"].result()
    await clock.advance(2 * DAY)
    await purged(runtime, "young", "waiting", "child of waiting")
    assert await ids(runtime) == {"live", "fail", "failed", "child of failed"}

    await runs["failed"].cancel()
    await reaches(runs["failed"], "cancelled")
    await clock.advance(2 * DAY)
    await purged(runtime, "failed", "child of failed")


async def test_nothing_is_deleted_by_default(start):
    runtime = await start(m, tuning=Tuning(tick=0.001), clock=(clock := VirtualClock()))
    await runtime.run(m, "end", id="old")
    await clock.advance(3650 * DAY)
    # A purge that ran would have had many turns by the end of these.
    for _ in range(50):
        await runtime.run(m, 3)
    assert "old" in await ids(runtime)


async def test_an_id_used_again_is_a_new_run_with_new_idempotency_keys(start):
    runtime = await start(m, clock=(clock := VirtualClock()), retention=DAY)
    first = await runtime.run(m, "end", id="r")
    assert await runtime.run(m, "end", id="r") == first
    await clock.advance(2 * DAY)
    await purged(runtime, "r")
    assert await runtime.run(m, "end", id="r") != first
    assert [kind for kind, _ in await kinds(await runtime.get("r"))] == ["started", "declared", "done", "closed"]


@pytest.mark.parametrize("follow", [False, True])
async def test_a_reader_is_never_given_events_of_the_run_that_took_the_id(start, follow):
    runtime = await start(m, clock=(clock := VirtualClock()), retention=DAY)
    run = await runtime.start(m, "wait" if follow else 300, id="r")
    await run.until_waiting()
    pages = run.history(page_size=10, follow=follow).pages()
    await anext(pages)
    await run.cancel()
    await run.until_waiting()
    await clock.advance(2 * DAY)
    await purged(runtime, "r")
    await runtime.run(m, 400, id="r")
    with pytest.raises(RunNotFound, match="purged"):
        async for _ in pages:
            pass


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchone()[0]


@one_loop
async def test_a_long_history_is_deleted_in_bounded_batches(tmp_path):
    store, rows = from_url(f"sqlite:///{tmp_path}/store.db"), []
    purge = store.purge

    async def counting(*args):
        rows.append(query(tmp_path / "store.db", "select count(*) from history"))
        return await purge(*args)

    store.purge = counting
    async with Runtime(
        m, store=store, clock=(clock := VirtualClock()), retention=DAY, tuning=Tuning(purge_rows=20)
    ) as runtime:
        await runtime.run(m, 150)
        await clock.advance(2 * DAY)
        rows.clear()
        await eventually(lambda: rows and not rows[-1])
    assert rows[0] > 100
    assert max(before - after for before, after in itertools.pairwise(rows)) <= 20


@one_loop
async def test_the_database_levels_off_under_churn_and_live_runs_survive(tmp_path):
    path, sizes = tmp_path / "store.db", []
    async with Runtime(m, store=f"sqlite:///{path}", clock=(clock := VirtualClock()), retention=DAY) as runtime:
        live = await runtime.start(m, "wait")
        for _ in range(6):
            await asyncio.gather(*[runtime.run(m, "end") for _ in range(500)])
            sizes.append(query(path, "pragma page_count"))
            await clock.advance(2 * DAY)
            await eventually(lambda: query(path, "select count(*) from runs") == 1)
        await live.signal("go")
        assert await live.result()
    assert sizes[-1] <= 1.2 * sizes[1]


@pytest.mark.parametrize(("retention", "error"), [(-1, ValueError), ("1d", TypeError)])
def test_a_bad_retention_is_refused(retention, error):
    with pytest.raises(error, match="retention"):
        Runtime(m, store="memory://", retention=retention)

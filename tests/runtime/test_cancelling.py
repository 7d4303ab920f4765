"""Cancelling runs, and child runs."""

import asyncio
import contextlib
import functools
import math
import sqlite3

import pytest

from asyncflow import (
    Client,
    Machine,
    Retry,
    RunCancelled,
    RunFailed,
    TaskFailed,
    child,
    current,
    fork,
    sleep,
    timeout,
    wait,
)
from tests.runtime.errands import failure, in_memory
from tests.support import eventually, forever, reaches


@pytest.fixture
def start(start, park_after):
    return functools.partial(start, park_after=park_after)


async def cancelled(run):
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()


def saga(log, blocker, gate=None):
    m = Machine("saga")

    @m.task
    async def note(text: str) -> None:
        if gate and text == "undo outer" and not gate.is_set():
            log.append("at the gate")
            await gate.wait()
        log.append(text)

    @m.task
    async def inner() -> None:
        await note("do inner")
        try:
            await blocker()
            await note("too far")
        finally:
            await note("undo inner")

    @m.state
    async def outer() -> None:
        await note("do outer")
        try:
            await inner()
        except asyncio.CancelledError:
            if current().cancelled:
                await note("undo outer")
                await sleep(0.01)
                await note("undone")
            raise

    @m.state(needs=(outer,))
    async def after(_: None) -> None:
        log.append("after")

    return m


BLOCKERS = [lambda: wait("never"), forever, lambda: asyncio.gather(wait("a"), sleep(99))]
SAGA = ["do outer", "do inner", "undo inner", "undo outer", "undone"]


@pytest.mark.parametrize("blocker", BLOCKERS, ids=["wait", "own code", "gather"])
async def test_clean_up_runs_from_the_inside_out(start, blocker):
    log, reached = [], asyncio.Event()

    def block():
        reached.set()
        return blocker()

    run = await (await start(m := saga(log, block))).start(m)
    await (reached.wait() if blocker is forever else run.until_waiting())
    await cancelled(run)
    await run.cancel()
    assert log == SAGA


async def test_a_cancel_sent_with_no_worker_and_interrupted_by_a_restart_cleans_up_once(start, store):
    log, gate = [], asyncio.Event()
    first = await start(m := saga(log, BLOCKERS[0], gate))
    await (await first.start(m, id="x")).until_waiting()
    await first.aclose()
    async with Client(store()) as client:
        await (await client.get("x")).cancel()
    second = await start(m)
    await eventually(lambda: "at the gate" in log)
    assert "being cancelled" in (await (await second.get("x")).describe()).reason
    await second.aclose()
    gate.set()
    with pytest.raises(RunCancelled):
        await (await start(m)).run(m, id="x")
    assert [entry for entry in log if entry != "at the gate"] == SAGA


async def test_what_has_not_begun_is_not_run_to_be_cancelled(start):
    m, log = Machine("m"), []

    @m.state(retry=Retry(delay=999))
    async def main() -> None:
        log.append("ran")
        raise ValueError

    runtime = await start(m)
    await cancelled(await runtime.start(m, delay=999))
    backing_off = await runtime.start(m)
    await backing_off.until_waiting()
    await cancelled(backing_off)
    assert log == ["ran"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_hundred_branches_are_cancelled_cleanly_in_debug_mode(start, streamed):
    m, began, tidied = Machine("m"), set(), []
    asyncio.get_running_loop().set_debug(True)

    @m.task
    async def tidy(n: int) -> None:
        tidied.append(n)

    @m.task
    async def branch(n: int) -> None:
        began.add(n)
        try:
            await (forever() if n % 2 else wait("never"))
        finally:
            await tidy(n)

    @m.state
    async def main() -> None:
        try:
            joined = fork(branch, range(500), limit=100)
            [each async for each in joined] if streamed else await joined
        finally:
            await tidy(-1)

    run = await (await start(m)).start(m)
    await eventually(lambda: len(began) == 100)
    await cancelled(run)
    assert (sorted(tidied), tidied[-1], len(began)) == (list(range(-1, 100)), -1, 100)


def tree(log):
    m = Machine("tree")

    @m.task
    async def tidy() -> None:
        log.append(current().run_id)

    @m.task
    async def sprout(_: int, depth: int) -> int:
        return await child(m, depth)

    @m.state
    async def main(depth: int) -> int:
        try:
            return sum(await fork(sprout, range(3), depth - 1)) if depth else await wait("leaf")
        except asyncio.CancelledError:
            await tidy()
            raise

    return m


@pytest.mark.parametrize("spawned", [2, 6, 13])
async def test_a_tree_of_children_is_cancelled_while_it_spawns(start, spawned):
    log = []
    runtime = await start(m := tree(log), concurrency=2)
    run = await runtime.start(m, 2)

    async def statuses():
        return [info.status async for info in runtime.runs()]

    async def enough():
        return len(await statuses()) >= spawned

    await (run.until_waiting() if spawned == 13 else eventually(enough))
    await cancelled(run)
    assert set(await statuses()) == {"cancelled"}
    assert len(log) == len(set(log)) and log[-1] == run.id
    assert spawned < 13 or len(log) == 13
    leaf = await runtime.start(m, 0)
    await leaf.signal("leaf", 1)
    assert await leaf.result() == 1


async def test_children_give_results_and_failures_and_are_retried_with_their_parent(start):
    parent, worker, log = Machine("parent"), Machine("worker"), []

    @worker.state
    async def work(n: int) -> tuple[int, int]:
        log.append(n)
        assert n != 2 and (n != 3 or log.count(3) == 3)
        return n, n

    @parent.state
    async def main() -> list[tuple[int, int]]:
        with pytest.raises(TaskFailed, match="AssertionError"):
            await child(worker, 2)
        with pytest.raises(TaskFailed, match="RunConflict"):
            await child(worker, 9, id="shared")
        return [await child(worker, 1, id="shared"), await child("worker", 3)]

    runtime = await start(parent, worker)
    await runtime.run(worker, 1, id="shared")
    run = await runtime.start(parent)
    for _ in range(2):
        with pytest.raises(RunFailed):
            await run.result()
        await run.retry()
    assert await run.result() == [(1, 1), (3, 3)]
    assert log == [1, 2, 3, 3, 3]


async def test_a_child_on_another_runtime_wakes_its_parent(start):
    parent, worker = Machine("parent"), Machine("worker")

    @worker.state
    async def work() -> int:
        return await wait("go")

    @parent.state
    async def main() -> int:
        return await child(worker, id="kid")

    run = await (await start(parent)).start(parent)
    other = await start(worker)
    await run.until_waiting()
    assert "the child run 'kid'" in (await run.describe()).reason
    await (await other.get("kid")).signal("go", 7)
    assert await run.result() == 7


async def test_a_rewind_cancels_the_children_that_it_forgets(start):
    runtime = await start(m := tree([]))
    run = await runtime.start(m, 1)
    await run.until_waiting()
    old = [info.id async for info in runtime.runs() if info.id != run.id]
    await run.rewind("main")
    for id in old:
        await reaches(await runtime.get(id), "cancelled")
    await run.until_waiting()
    async for info in runtime.runs(status="waiting"):
        if info.id != run.id:
            await (await runtime.get(info.id)).signal("leaf", 1)
    assert (len(old), await run.result()) == (3, 3)


async def ended_by_force(run):
    await run.cancel(force=True)
    assert (await run.describe()).status == "cancelled"
    with pytest.raises(RunCancelled):
        await run.result()


@pytest.mark.parametrize("begun", [False, True])
async def test_a_forced_cancel_needs_no_worker(start, store, begun):
    m = saga(log := [], BLOCKERS[0])
    async with Client(store()) as client:
        run = await client.start(m)
        if begun:
            runtime = await start(m)
            await run.until_waiting()
            await runtime.aclose()
        await ended_by_force(run)
    assert log == SAGA[: 2 * begun]


async def test_a_forced_cancel_ends_a_clean_up_that_hangs_on_another_worker(start, store):
    m = saga(log := [], BLOCKERS[0], gate := asyncio.Event())
    await start(m)
    async with Client(store()) as client:
        run = await client.start(m)
        await run.until_waiting()
        await run.cancel()
        await eventually(lambda: "at the gate" in log)
        await ended_by_force(run)
    gate.set()
    assert "undone" not in log


async def test_a_forced_cancel_ends_a_state_that_ignores_it(start):
    m, begun, let_go = Machine("m"), asyncio.Event(), asyncio.Event()

    @m.state
    async def stubborn() -> None:
        begun.set()
        while not let_go.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await let_go.wait()

    run = await (await start(m)).start(m)
    await begun.wait()
    try:
        await ended_by_force(run)
    finally:
        let_go.set()


async def test_a_forced_cancel_does_not_wait_for_children_who_clean_up_when_they_are_served(start):
    kid, m = saga(log := [], BLOCKERS[0]), Machine("m")

    @m.task(task_list="unserved")
    async def afar() -> None:
        log.append("afar")

    @m.state
    async def main() -> None:
        await asyncio.gather(child("saga", id="kid"), afar())

    runtime, other = await start(m, task_lists=["default"]), await start(kid)
    run = await runtime.start(m)
    await eventually(lambda: log == SAGA[:2])
    await (await other.get("kid")).until_waiting()
    await other.aclose()
    await ended_by_force(run)
    await reaches(await (await start(m, kid)).get("kid"), "cancelled")
    assert log == SAGA


async def test_a_child_that_is_cancelled_by_force_with_no_worker_fails_its_parent(start):
    m = Machine("m")

    @m.state
    async def main() -> None:
        await child("unserved", id="kid")

    runtime = await start(m)
    run = await runtime.start(m)
    await reaches(run, "waiting")
    await ended_by_force(await runtime.get("kid"))
    with pytest.raises(RunFailed, match="RunCancelled"):
        await run.result()


@pytest.fixture
async def damaged(start, tmp_path):
    """A runtime whose run "x" has a damaged history, and the log of its child "kid"."""
    kid, m = saga(log := [], BLOCKERS[0]), Machine("m")

    @m.state
    async def main() -> None:
        await child(kid, id="kid")

    first = await start(m, kid)
    await (await first.start(m, id="x")).until_waiting()
    await first.aclose()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
        db.execute("update history set body = zeroblob(length(body)) where run = 1 and seq > 1")
    return await start(m, kid), log


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_forced_cancel_ends_a_run_whose_history_is_damaged(damaged):
    run = await damaged[0].get("x")
    await run.cancel(force=True)
    with pytest.raises(RunCancelled):
        await run.result()


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_forced_cancel_ends_a_run_whose_history_is_damaged_and_reaches_its_child(damaged):
    runtime, log = damaged
    await ended_by_force(await runtime.get("x"))
    await reaches(await runtime.get("kid"), "cancelled")
    assert log == SAGA


@in_memory
async def test_a_call_by_a_forks_source_cleans_up_when_the_parked_run_is_cancelled(start, m, chores):
    async def items():
        yield await chores.hold()

    @m.state
    async def main() -> None:
        await fork(chores.hold, items())

    run = await (await start(m, park_after=0)).start(m)
    await run.until_waiting()
    await cancelled(run)
    assert chores.log == ["take", "release"]


@in_memory
async def test_a_fork_that_a_rerun_leaves_at_once_is_still_cancelled(start, m, chores):
    @m.task
    async def branch(n: int) -> None:
        await (chores.hold() if n else asyncio.sleep(0))

    @m.state
    async def main() -> None:
        async with timeout(999):
            async for _ in fork(branch, range(2)):
                await wait("go")
                break

    run = await (await start(m, park_after=0)).start(m)
    await run.until_waiting()
    await run.signal("go")
    await run.result()
    assert chores.log == ["take", "release"]


@in_memory
async def test_clean_up_never_gets_the_key_of_a_call_that_began_unrecorded(start, store, m, chores):
    keys = {}

    @m.task
    async def pay(what: str) -> None:
        keys[what] = current().idempotency_key
        if what == "charge":
            await store().seize("x", math.inf)
            await forever()

    @m.state
    async def main() -> None:
        await chores.note("begin")
        try:
            await pay("charge")
        finally:
            await pay("refund")

    run = await (await start(m)).start(m, id="x")
    await eventually(lambda: keys)
    await cancelled(run)
    assert keys["charge"] != keys["refund"]


@in_memory
async def test_a_cancel_that_has_not_reached_a_branch_costs_it_no_attempts(start, m, chores):
    @m.task
    async def hold_until_cancelled() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await wait("never")

    @m.task(retry=Retry(delay=0))
    async def branch(n: int) -> int:
        if n and current().attempt == 1:
            await hold_until_cancelled()
            raise ValueError
        return n

    @m.state
    async def main() -> list[str]:
        _, results = await asyncio.gather(chores.fail_once(), fork(branch, range(2), return_exceptions=True))
        return [str(each) for each in results]

    run = await (await start(m)).start(m)
    await run.until_waiting()
    await run.signal("fail")
    await failure(run)
    await run.retry()
    assert await run.result() == ["0", "1"]

"""Tasks on other task lists, executed by other runtimes."""

import asyncio
from collections import Counter

import pytest

from asyncflow import (
    Machine,
    Retry,
    RunCancelled,
    RunFailed,
    Skip,
    TaskFailed,
    add_branch,
    add_state,
    current,
    emit,
    fork,
    progress,
    resource,
    wait,
)
from tests.support import eventually, forever


@pytest.fixture
def fleet(start, park_after):
    async def fleet(m, workers=2):
        for number in range(workers):
            await start(m, task_lists=["workers"], resources={str: f"worker {number}"})
        return await start(m, task_lists=["default"], resources={str: "home"}, park_after=park_after)

    return fleet


async def test_one_fork_spreads_over_every_worker_on_the_list(fleet):
    m, busy = Machine("m"), set()

    @m.task(task_list="workers")
    async def where(n: int, *, label: str = "") -> tuple[int, str]:
        busy.add(resource(str))
        await eventually(lambda: len(busy) == 2)
        return n, resource(str) + label

    @m.state
    async def main() -> list[tuple[int, str]]:
        return [*await fork(where, range(60)), await where(60, label="")]

    home = await fleet(m)
    results = await home.run(m, id="x")
    assert [n for n, _ in results] == list(range(61))
    assert {name for _, name in results} == {"worker 0", "worker 1"}
    assert [info.id async for info in home.runs()] == ["x"]


async def test_growth_and_progress_come_back(fleet):
    m = Machine("m")

    @m.task
    async def link(n: int) -> None:
        add_branch(visit, n * 2 % 11)

    @m.task
    async def extra(n: int) -> None:
        emit("extra", n + 1)

    @m.task(task_list="workers")
    async def visit(n: int) -> int:
        await link(n)
        if n == 5:
            progress(f"{current().run_id} {current().state.split('/')[0]}")
            add_state("added", extra, needs=("five",))
            emit("five", n)
        return n

    @m.state
    async def main() -> list[int]:
        return sorted(await fork(visit, [1], identity=int))

    @m.state(needs=("extra",), task_list="workers")
    async def last(n: int) -> str:
        return f"{n} on a {resource(str)[:6]}"

    @m.state(task_list="workers")
    async def skipped() -> int:
        raise Skip

    run = await (await fleet(m)).start(m, id="x")
    assert await run.result() == {"main": list(range(1, 11)), "last": "6 on a worker", "skipped": None}
    assert [value async for value in run.progress()] == ["x main"]


async def test_retries_timeouts_and_listed_errors_work_across_workers(fleet):
    m, keys, mended = Machine("m"), Counter(), []

    @m.task(task_list="workers", retry=Retry(attempts=2, delay=0), timeout=0.05, raises=KeyError)
    async def work(how: str) -> str:
        keys[current().idempotency_key] += 1
        if how == "listed":
            raise KeyError("no such")
        if how == "wait":
            await wait("never")
        return "done" if mended else await forever()

    @m.state
    async def main() -> str:
        with pytest.raises(KeyError, match="no such"):
            await work("listed")
        with pytest.raises(TaskFailed, match="another task list"):
            await work("wait")
        return await work("slow")

    run = await (await fleet(m)).start(m)
    with pytest.raises(RunFailed) as failed:
        await run.result()
    assert (failed.value.failure.type, failed.value.failure.state) == ("TimeoutError", "main/work#2")
    mended.append(True)
    await run.retry()
    assert await run.result() == "done"
    assert list(keys.values()) == [1, 2, 3]


async def test_a_cancel_reaches_the_workers_and_waits_for_their_clean_up(fleet):
    m, began, tidied = Machine("m"), [], []

    @m.task
    async def tidy(n: int) -> None:
        await asyncio.sleep(0.01)
        tidied.append(n)

    @m.task(task_list="workers")
    async def work(n: int) -> None:
        try:
            began.append(n)
            await forever()
        finally:
            await tidy(n)

    @m.state
    async def main() -> None:
        await fork(work, range(6))

    run = await (await fleet(m)).start(m)
    await eventually(lambda: len(began) == 6)
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert sorted(tidied) == list(range(6))


async def test_a_run_waits_visibly_for_a_list_that_nobody_serves(fleet, start):
    m = Machine("m")

    @m.state(task_list="workers")
    def main(n: int) -> int:
        return n + 1

    run = await (await fleet(m, workers=0)).start(m, 1)

    async def says_why():
        return "the task list 'workers'" in ((await run.describe()).reason or "")

    await eventually(says_why)
    await start(m)
    assert await run.result() == 2

"""Tasks that run in reactor pools."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from asyncflow import (
    DefinitionError,
    EagerReactor,
    LazyReactor,
    Machine,
    PoolError,
    ReactorPool,
    Retry,
    RunFailed,
    Runtime,
    SimpleReactor,
    current,
    fork,
)

far = Machine("far")


@far.task(pool="pool")
def plain(n: int, *, by: int = 1) -> tuple[int, int, str]:
    return n * by, os.getpid(), current().state


@far.task(pool="pool")
async def awaited(n: int) -> tuple[int, int, str]:
    await asyncio.sleep(0)
    return n, os.getpid(), threading.current_thread().name


@far.task(pool="pool", retry=Retry(attempts=3, delay=0), timeout=3)
def troubled(folder: str) -> int:
    attempt = current().attempt
    with open(f"{folder}/{attempt}", "w") as file:
        file.write(str(os.getpid()))
    if attempt == 1:
        os._exit(1)
    time.sleep(60 if attempt == 2 else 0)
    return attempt


@far.task(pool="pool")
async def calling() -> None:
    await awaited(1)


@far.state
async def main(what: str) -> list[tuple[int, int, str]] | int | None:
    if what == "calling":
        return await calling()
    if what.startswith("/"):
        return await troubled(what)
    return [*await fork(awaited, range(3)), await plain(3, by=1)]


@pytest.fixture
def store():
    return lambda: "memory://"


@pytest.mark.parametrize("kind", [SimpleReactor, EagerReactor, LazyReactor])
@pytest.mark.parametrize("on", ["loop", "thread", "process", "executor"])
async def test_tasks_run_on_every_kind_of_reactor(start, kind, on):
    with ThreadPoolExecutor(2) as executor:
        async with ReactorPool.bounded([kind(1, executor if on == "executor" else on)]) as pool:
            results = await (await start(far, pools={"pool": pool})).run(far, "")
    assert [n for n, _, _ in results] == [0, 1, 2, 3]
    assert {pid == os.getpid() for _, pid, _ in results} == {on != "process"}
    assert results[3][2] == "main/plain#0"
    assert on == "process" or (results[0][2] == "MainThread") == (on == "loop")


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_a_dead_worker_fails_one_attempt_and_a_timeout_kills_the_work(start, tmp_path):
    async with ReactorPool.bounded([SimpleReactor(1, "process")]) as pool:
        assert await (await start(far, pools={"pool": pool})).run(far, str(tmp_path)) == 3
        assert not psutil.pid_exists(int((tmp_path / "2").read_text()))


@pytest.mark.parametrize("on", ["thread", "process"])
async def test_a_task_off_the_loop_makes_no_durable_calls(start, on):
    async with ReactorPool.bounded([SimpleReactor(1, on)]) as pool:
        with pytest.raises(RunFailed, match="UsageError"):
            await (await start(far, pools={"pool": pool})).run(far, "calling")


async def test_nested_forks_finish_on_a_pool_of_one(start):
    m, active = Machine("m"), []

    @m.task(pool="one")
    async def tree(depth: int) -> int:
        active.append(depth)
        await asyncio.sleep(0.001)
        assert active.pop() == depth and not active
        return sum(await fork(tree, [depth - 1] * 3)) if depth else 1

    @m.state
    async def root() -> int:
        return await tree(3)

    async with ReactorPool.synchronous(SimpleReactor(1)) as pool:
        assert await (await start(m, pools={"one": pool})).run(m) == 27


async def test_what_cannot_work_is_refused_at_once(start):
    m = Machine("m")

    @m.state(pool="cpu")
    def local() -> None: ...

    async with ReactorPool.bounded([SimpleReactor(1, "process")]) as pool:
        with pytest.raises(DefinitionError, match=r"'local'.*'cpu'"):
            Runtime(m, store="memory://", pools={"gpu": pool})
        with pytest.raises(RunFailed, match="top level of a module"):
            await (await start(m, pools={"cpu": pool})).run(m)
    with pytest.raises(PoolError, match="closed"):
        Runtime(m, store="memory://", pools={"cpu": pool})

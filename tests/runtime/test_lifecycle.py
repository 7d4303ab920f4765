"""A runtime leaves its loop as it found it."""

import asyncio
import threading

import pytest

from asyncflow import Machine, Runtime, UsageError
from tests.conftest import pytest_asyncio_loop_factories

m = Machine("m")


@m.state
def main(n: int) -> int:
    return n + 1


def settings(loop):
    return loop.get_task_factory(), loop.get_exception_handler(), loop.get_debug()


def test_many_fresh_loops_each_with_two_runtimes_leak_nothing(tmp_path):
    async def once(n):
        before, store = settings(asyncio.get_running_loop()), f"sqlite:///{tmp_path}/store.db"
        async with Runtime(m, store=store) as one, Runtime(m, store="memory://") as other:
            assert [await one.run(m, n), await other.run(m, n)] == [n + 1] * 2
        assert settings(asyncio.get_running_loop()) == before
        assert asyncio.all_tasks() == {asyncio.current_task()}

    threads, factories = set(threading.enumerate()), list(pytest_asyncio_loop_factories(None, None).values())
    for n in range(200):
        with asyncio.Runner(loop_factory=factories[n % len(factories)]) as runner:
            runner.run(once(n))
    assert set(threading.enumerate()) <= threads
    assert [file.name for file in tmp_path.iterdir()] == ["store.db"]


async def test_it_is_entered_and_left_from_different_tasks_and_then_again(store):
    runtime = Runtime(m, store=store())
    for n in range(2):
        await asyncio.create_task(runtime.__aenter__())
        with pytest.raises(UsageError, match="open already"):
            await runtime.__aenter__()
        assert await runtime.run(m, n) == n + 1
        await asyncio.create_task(runtime.__aexit__(None, None, None))


async def test_serve_opens_and_closes_it(store, start):
    serving = asyncio.create_task(Runtime(m, store=store()).serve())
    assert await (await start()).run(m, 1) == 2
    serving.cancel()
    await asyncio.wait([serving])
    assert serving.cancelled()

import asyncio
import contextlib
import contextvars
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from asyncflow.errors import PoolError, UsageError
from asyncflow.reactors import EagerReactor, LazyReactor, ReactorPool, SimpleReactor
from tests.reactors.parts import Gates, double, double_later, fail, forever, turns

pytestmark = pytest.mark.usefixtures("reported")

tenant = contextvars.ContextVar("tenant")


@pytest.fixture(params=["loop", "thread", "executor"])
def on(request):
    with ThreadPoolExecutor(4) as executor:
        yield executor if request.param == "executor" else request.param


async def thread_of_coroutine():
    return threading.get_ident()


async def test_functions_run_where_the_reactor_says(on):
    async with SimpleReactor(on=on) as reactor:
        plain, awaited, wrapped = await reactor.react(
            threading.get_ident, thread_of_coroutine, lambda: thread_of_coroutine()
        )
        here = threading.get_ident()
        assert plain != here
        assert (awaited == here) == (wrapped == here) == (on == "loop")
        assert await reactor.react(threading.get_ident, inline=True) == [here]
        assert await reactor.of([0]).then(lambda _: threading.get_ident(), inline=True) == [here]
        with pytest.raises(KeyError, match="lost"):
            await reactor.of(["lost"]).then(fail)


async def test_a_thread_reactor_runs_uvloop_where_it_is_installed(monkeypatch):
    async def loop_module():
        return type(asyncio.get_running_loop()).__module__

    pytest.importorskip("uvloop")
    async with SimpleReactor(on="thread") as reactor:
        assert await reactor.react(loop_module) == ["uvloop"]
    monkeypatch.setitem(sys.modules, "uvloop", None)
    async with SimpleReactor(on="thread") as reactor:
        assert (await reactor.react(loop_module).first()).startswith("asyncio")


async def test_blocking_calls_overlap_up_to_the_parallelism(on):
    barrier = threading.Barrier(4, timeout=20)
    async with EagerReactor(4, on) as reactor:
        assert sorted(await reactor.react(*[barrier.wait] * 4)) == [0, 1, 2, 3]


async def test_a_call_sees_its_callers_context(on):
    async def read():
        return tenant.get()

    async with ReactorPool.synchronous(SimpleReactor(on=on)) as pool:
        slot = await pool.slot()
        tenant.set("ada")
        assert [await slot.call(tenant.get), await slot.call(read)] == ["ada", "ada"]
        assert slot.on_loop == (on == "loop")
        slot.release()
        with pytest.raises(UsageError, match="released"):
            await slot.call(read)


async def test_a_thread_that_cannot_be_stopped_keeps_its_permit(on):
    began, finish, loop = asyncio.Event(), threading.Event(), asyncio.get_running_loop()

    def block():
        loop.call_soon_threadsafe(began.set)
        finish.wait(20)
        return double_later(1)

    async with ReactorPool.synchronous(SimpleReactor(1, on)) as pool:
        slot = await pool.slot()
        call = asyncio.create_task(slot.call(block))
        await began.wait()
        call.cancel()
        await asyncio.wait([call])
        slot.release()
        slot.release()
        slot.settled.cancel()
        settled, following = slot.settled, asyncio.create_task(pool.slot())
        await turns()
        assert not settled.done() and not following.done()
        finish.set()
        await settled
        (await following).release()
        assert (pool.idle, pool.leased) == (1, 0)


async def test_cancelling_a_call_cancels_its_coroutine(on):
    began, loop, ended = asyncio.Event(), asyncio.get_running_loop(), []

    async def work():
        loop.call_soon_threadsafe(began.set)
        try:
            await forever()
        finally:
            await asyncio.sleep(0.01)
            ended.append(True)

    async with ReactorPool.synchronous(SimpleReactor(1, on)) as pool:
        slot = await pool.slot()
        call = asyncio.create_task(slot.call(work))
        await began.wait()
        call.cancel()
        await asyncio.wait([call])
        await slot.settled
        assert call.cancelled() and ended == [True]


async def test_a_thread_loop_survives_a_function_that_exits():
    async def leave():
        sys.exit(3)

    async with SimpleReactor(on="thread") as reactor:
        with pytest.raises(PoolError, match="SystemExit"):
            await reactor.react(leave)
        assert await reactor.of([1]).then(double_later) == [2]


async def test_closing_fails_the_consumers_of_running_streams(on):
    reactor = LazyReactor(on=on)
    unstarted = reactor.of([1])
    consumer = asyncio.ensure_future(reactor.react(forever).batch(2))
    await turns()
    await reactor.aclose()
    await reactor.aclose()
    for stream in (consumer, unstarted):
        with pytest.raises(PoolError, match="closed"):
            await stream
    with pytest.raises(PoolError, match="closed"):
        reactor.of([1])


async def test_leaving_the_block_finishes_unread_streams_unless_it_failed():
    async with EagerReactor() as reactor:
        stream = reactor.of(range(3)).then(double).batch(2)
    assert await stream == [[0, 2], [4]]

    gates = Gates()
    with contextlib.suppress(KeyError):
        async with EagerReactor() as reactor:
            stream = reactor.of([1]).then(gates.wait)
            await turns()
            fail("in the block")
    assert gates.cancelled == [1]


async def test_an_executor_stays_its_owners():
    with ThreadPoolExecutor(1) as executor:
        async with SimpleReactor(on=executor) as reactor:
            await reactor.react(os.getpid)
        assert executor.submit(double, 2).result() == 4
    async with SimpleReactor(on=executor) as reactor:
        with pytest.raises(PoolError, match="did not accept double"):
            await reactor.react(partial(double, 1))


async def test_bad_reactors_are_refused():
    with pytest.raises(ValueError, match="parallelism must be at least 1"):
        EagerReactor(0)
    with pytest.raises(TypeError, match="parallelism must be a whole number"):
        EagerReactor("thread")
    with pytest.raises(ValueError, match="'threads'"):
        EagerReactor(on="threads")
    with ThreadPoolExecutor(1) as loopless, pytest.raises(UsageError, match="running event loop"):
        loopless.submit(EagerReactor().of, [1]).result()

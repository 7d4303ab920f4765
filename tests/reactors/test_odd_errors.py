"""Exceptions that Python's own futures and loops mishandle are failures like any other."""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

from asyncflow import EagerReactor, PoolError, ReactorPool, Retry

pytestmark = pytest.mark.usefixtures("reported")


class NoProblems(Exception):
    def __len__(self):
        return 0


def throw(kind):
    raise kind


async def throw_later(kind):
    await asyncio.sleep(0)
    raise kind


async def lose_a_reply(*_):
    reply = asyncio.get_running_loop().create_future()
    reply.cancel()
    await reply


@pytest.fixture(params=["loop", "thread", "executor"])
def on(request):
    with ThreadPoolExecutor(2) as executor:
        yield executor if request.param == "executor" else request.param


@pytest.mark.parametrize("fn", [throw, throw_later])
async def test_an_exception_that_is_false_is_a_failure(on, fn):
    async with EagerReactor(on=on) as reactor:
        assert await reactor.of([NoProblems]).then(fn).on_fail(type) == [NoProblems]
        with pytest.raises(NoProblems):
            await reactor.of([NoProblems]).then(fn).batch(2)


@pytest.mark.asyncio(loop_factories=["asyncio"])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
async def test_an_exception_that_is_false_is_a_failure_in_another_process():
    # With fork, as spawn leaves a tracker process behind.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        for on in (executor, "process"):
            async with EagerReactor(on=on) as reactor:
                assert await reactor.of([NoProblems]).then(throw).on_fail(type) == [NoProblems]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
async def test_an_exit_on_a_thread_fails_only_its_element(on, kind):
    async with EagerReactor(on=on) as reactor:
        [message] = await reactor.of([kind]).then(throw).on_fail(str, on=PoolError)
    assert message == f"throw raised {kind.__name__}()"


async def test_a_stray_cancel_is_retried(on):
    tries = []

    async def fetch(n):
        tries.append(n)
        return n if len(tries) == 3 else await lose_a_reply()

    async with EagerReactor(on=on) as reactor:
        assert await reactor.of([7]).retry(fetch, Retry(attempts=3, delay=0)) == [7]


async def test_a_stray_cancel_reaches_a_handler_from_any_operator():
    async def source():
        yield await lose_a_reply()

    async with EagerReactor() as reactor:
        for stream in (
            reactor.of(source()),
            reactor.of([1]).filter(lose_a_reply),
            reactor.of([1]).flat_map(lambda _: source()),
            reactor.of([1]).distinct(lose_a_reply),
            reactor.of([1]).scan(lose_a_reply, 0),
        ):
            assert await stream.on_fail(lambda error: type(error.__cause__)) == [asyncio.CancelledError]


async def test_a_stray_cancel_in_a_slot_does_not_cancel_its_caller(on):
    async with ReactorPool.synchronous(EagerReactor(on=on)) as pool:
        slot = await pool.slot()
        for fn in (lose_a_reply, lambda: lose_a_reply(), partial(throw, asyncio.CancelledError)):
            with pytest.raises(PoolError, match="not by its caller"):
                await slot.call(fn)
        slot.release()


def group(*members):
    return BaseExceptionGroup("several", members)


@pytest.mark.parametrize(
    ("on", "error", "tries"),
    [
        (OSError, group(ConnectionError()), 2),
        ((OSError, KeyError), group(KeyError(), group(OSError(), group(KeyError()))), 2),
        (OSError, group(OSError(), group(ValueError())), 1),
        (ExceptionGroup, group(ValueError()), 2),
    ],
)
async def test_a_group_is_retried_if_all_its_members_would_be(on, error, tries):
    calls = []

    async def fetch(_):
        calls.append(1)
        raise error

    async with EagerReactor() as reactor:
        with pytest.raises(ExceptionGroup):
            await reactor.of([1]).retry(fetch, Retry(attempts=2, delay=0, on=on))
    assert len(calls) == tries


def test_a_policy_for_every_exception_covers_a_stray_cancel():
    for error in (asyncio.CancelledError(), group(asyncio.CancelledError(), OSError())):
        assert Retry(delay=0).pause(error, 1) == 0
        assert Retry(delay=0, on=OSError).pause(error, 1) is None
    assert Retry().pause(KeyboardInterrupt(), 1) is None

import asyncio
import threading
from collections import Counter

import pytest

from asyncflow.errors import PoolError
from asyncflow.reactors import EagerReactor, LazyReactor, ReactorPool, SimpleReactor
from asyncflow.reactors.reactor import cpu_count
from tests.reactors.parts import Gates, double, fail, forever, turns, until

pytestmark = pytest.mark.usefixtures("reported")


def counts(pool):
    return pool.idle, pool.leased, pool.waiting


def hold(pool, gates, name):
    return asyncio.create_task(pool.react(lambda _: gates.wait(name)))


def hold_slot(pool, gates, name):
    async def run():
        slot = await pool.slot()
        try:
            return await slot.call(gates.wait, name)
        finally:
            slot.release()

    return asyncio.create_task(run())


async def test_calls_in_turn_use_each_reactor():
    reactors = [EagerReactor(), EagerReactor()]
    async with ReactorPool.bounded(reactors) as pool:
        assert [await pool.react(lambda reactor: reactor) for _ in range(2)] == reactors
    assert all(reactor.closed for reactor in reactors)


async def test_borrowers_beyond_the_bound_wait_their_turn():
    gates = Gates()
    async with ReactorPool.bounded([EagerReactor(), EagerReactor()]) as pool:
        holders = [hold(pool, gates, number) for number in range(4)]
        await turns()
        assert (gates.started, counts(pool)) == ([0, 1], (0, 2, 2))
        await gates.open(1, 0, 2, 3)
        assert await asyncio.gather(*holders) == gates.started == [0, 1, 2, 3]
        assert counts(pool) == (2, 0, 0)


async def test_a_late_borrower_cannot_jump_the_queue():
    gates = Gates()
    await gates.open("early", "late")
    async with ReactorPool.synchronous(EagerReactor()) as pool:
        async with pool.borrow():
            early = hold(pool, gates, "early")
            await turns()
        await pool.react(lambda _: gates.wait("late"))
        await early
        assert gates.started == ["early", "late"]


async def test_a_synchronous_pool_keeps_its_reactor_when_nobody_waits():
    async def build(reactor):
        return reactor.of([1]).then(double)

    async with ReactorPool.synchronous(LazyReactor()) as pool:
        assert await pool.react(build) == await pool.react(build, timeout=0) == [2]


async def test_a_lease_lasts_until_its_work_settles():
    gates = Gates()
    async with ReactorPool.synchronous(EagerReactor()) as pool:
        async with pool.borrow() as reactor:
            stream = reactor.of([1]).then(gates.wait)
        await turns()
        assert counts(pool) == (0, 1, 0)
        await gates.open(1)
        assert counts(pool) == (1, 0, 0)
        assert await stream == [1]


async def test_a_failed_lease_cancels_its_work_and_waits_out_its_threads():
    began, finish, gates = threading.Event(), threading.Event(), Gates()
    async with ReactorPool.synchronous(EagerReactor()) as pool:
        with pytest.raises(KeyError):
            async with pool.borrow() as reactor:
                reactor.of([1]).then(gates.wait)
                reactor.react(lambda: (began.set(), finish.wait(20)))
                await until(began.is_set)
                fail("in the block")
        assert (gates.cancelled, counts(pool)) == ([1], (0, 1, 0))
        finish.set()
        await pool.react(lambda _: None)


async def test_a_waiter_that_times_out_or_is_cancelled_loses_nothing():
    async with ReactorPool.synchronous(EagerReactor()) as pool:
        async with pool.borrow():
            with pytest.raises(TimeoutError, match="no reactor came free"):
                await pool.react(forever, timeout=0.001)
            waiter = asyncio.create_task(pool.slot())
            await turns()
        waiter.cancel()  # It has been handed the reactor, and has not run since.
        await asyncio.wait([waiter])
        assert counts(pool) == (1, 0, 0)


async def test_adding_a_reactor_serves_a_waiter():
    async with ReactorPool.unbounded([]) as pool:
        waiter = asyncio.create_task(pool.react(lambda reactor: reactor))
        await turns()
        pool.add(reactor := EagerReactor())
        assert await waiter is reactor


async def test_an_elastic_pool_reuses_then_creates_then_retires():
    async with ReactorPool.elastic(EagerReactor, idle_timeout=0.01) as pool:
        async with pool.borrow() as first:
            pass
        async with pool.borrow() as again, pool.borrow() as second:
            assert again is first and second is not first
            await asyncio.sleep(0.02)
            assert not first.closed
        await until(lambda: first.closed and second.closed)
        assert counts(pool) == (0, 0, 0)
        assert await pool.react(lambda reactor: reactor.of([1])) == [1]


@pytest.mark.parametrize("kind", [SimpleReactor, EagerReactor, LazyReactor])
async def test_presets(kind):
    async with ReactorPool.parallel(kind) as pool, pool.borrow() as wide:
        assert (type(wide), wide.parallelism, wide.on) == (kind, cpu_count(), "loop")
    async with ReactorPool.sequential(kind) as pool, pool.borrow() as narrow:
        assert (type(narrow), narrow.parallelism, narrow.on) == (kind, 1, "thread")


async def test_slots_spread_over_the_reactors_up_to_their_parallelism():
    async def thread():
        return threading.get_ident()

    async with ReactorPool.bounded([SimpleReactor(1, "thread"), SimpleReactor(3, "thread")]) as pool:
        slots = [await pool.slot() for _ in range(4)]
        fifth = asyncio.create_task(pool.slot())
        threads = [await slot.call(thread) for slot in slots]
        assert threads[0] != threads[1] and sorted(Counter(threads).values()) == [1, 3]
        assert counts(pool) == (0, 2, 1)
        slots[0].release()
        assert await (await fifth).call(thread) == threads[0]


async def test_slots_and_leases_share_one_queue():
    gates = Gates()
    async with ReactorPool.synchronous(SimpleReactor(4)) as pool:
        holders = [
            hold_slot(pool, gates, 0),
            hold(pool, gates, 1),
            *(hold_slot(pool, gates, n) for n in (2, 3)),
        ]
        for opened, started in (((), [0]), ((0,), [0, 1]), ((1,), [0, 1, 2, 3])):
            await gates.open(*opened)
            assert gates.started == started
        await gates.open(2, 3)
        await asyncio.gather(*holders)


async def test_slots_on_an_elastic_pool_share_one_reactor_and_leases_do_not_wait():
    gates, made = Gates(), []
    async with ReactorPool.elastic(lambda: made.append(SimpleReactor(2)) or made[-1]) as pool:
        holders = [hold_slot(pool, gates, number) for number in range(20)]
        await turns()
        assert (len(made), gates.started) == (1, [0, 1])
        for number in range(20):
            assert await pool.react(lambda reactor: reactor) is made[1]
            await gates.open(number)
            assert len(gates.started) <= number + 3
        await asyncio.gather(*holders)
        assert len(made) == 2


async def test_a_closed_pool_fails_waiters_and_newcomers():
    pool = ReactorPool.unbounded([SimpleReactor(1)])
    slot = await pool.slot()
    waiters = [asyncio.create_task(pool.slot()), asyncio.create_task(pool.react(forever))]
    await turns()
    await pool.aclose()
    for call in (*waiters, pool.slot(), pool.react(forever), pool.__aenter__(), slot.call(double, 1)):
        with pytest.raises(PoolError, match="closed"):
            await call
    with pytest.raises(PoolError, match="closed"):
        pool.add(SimpleReactor())
    slot.release()


async def test_bad_pools_are_refused():
    reactor = SimpleReactor()
    for mistake, message in [
        (lambda: ReactorPool.bounded([]), "at least one reactor"),
        (lambda: ReactorPool.bounded(reactor), "list of reactors"),
        (lambda: ReactorPool.bounded([SimpleReactor]), "holds reactors"),
        (lambda: ReactorPool.bounded([reactor, reactor]), "in a pool already"),
        (lambda: ReactorPool.elastic(reactor), "takes a function"),
        (lambda: ReactorPool.parallel(reactor), "class of reactor"),
        (lambda: ReactorPool.parallel(SimpleReactor, on="gpu"), "'gpu'"),
    ]:
        with pytest.raises((TypeError, ValueError, PoolError), match=message):
            mistake()
    for pool in (ReactorPool.bounded([reactor]), ReactorPool.synchronous(SimpleReactor())):
        with pytest.raises(PoolError, match="takes no more"):
            pool.add(SimpleReactor())
    with pytest.raises(TypeError, match="holds reactors, not 3"):
        await ReactorPool.elastic(lambda: 3).slot()

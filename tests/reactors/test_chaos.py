"""Random borrows, slots, errors, timeouts and cancellations against one pool."""

import asyncio
import contextlib
import os
import random
import threading
import time
from collections import defaultdict
from functools import partial

import pytest

from asyncflow.reactors import EagerReactor, LazyReactor, ReactorPool
from tests.reactors.parts import fail, turns, until

pytestmark = pytest.mark.usefixtures("reported")


class Ledger:
    """Knows who is running on each reactor, and notes any breach of a limit or a lease."""

    def __init__(self):
        self.lock, self.running = threading.Lock(), defaultdict(list)
        self.breaches, self.calls = [], 0

    @contextlib.contextmanager
    def entry(self, reactor, owner):
        with self.lock:
            self.calls += 1
            (running := self.running[reactor]).append(owner)
            if len(running) > reactor.parallelism or len(set(running)) > 1:
                self.breaches.append((reactor, list(running)))
        try:
            yield
        finally:
            with self.lock:
                running.remove(owner)

    def plain(self, reactor, owner, pause):
        with self.entry(reactor, owner):
            time.sleep(pause / 1000)
        return pause or fail("by design")

    async def awaited(self, reactor, owner, pause):
        with self.entry(reactor, owner):
            await asyncio.sleep(pause / 1000)
        return pause or fail("by design")


async def storm(rng, visit, visitors):
    async def visitor(own):
        await asyncio.sleep(own.random() * 0.1)
        with contextlib.suppress(KeyError, TimeoutError):
            async with asyncio.timeout(own.choice([None, None, own.random() * 0.02])):
                await visit(own)

    tasks = [asyncio.create_task(visitor(random.Random(rng.random()))) for _ in range(visitors)]
    for task in rng.choices(tasks, k=visitors // 3):
        await asyncio.sleep(rng.random() * 0.003)
        task.cancel()
    await asyncio.wait(tasks)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["bounded", "synchronous", "elastic"])
async def test_no_reactor_is_lost_and_no_limit_is_broken(kind, seed):
    rng, ledger, reactors = random.Random(seed), Ledger(), []

    def make():
        reactors.append(rng.choice([EagerReactor, LazyReactor])(rng.randint(1, 3), rng.choice(["loop", "thread"])))
        return reactors[-1]

    async def visit(own):
        work = own.choice([ledger.plain, ledger.awaited])
        if own.random() < 0.4:
            slot = await pool.slot()
            reactor = next(each for each in reactors if each._engine is slot._engine)
            try:
                await slot.call(work, reactor, "slots", own.randrange(4))
            finally:
                slot.release()
            return
        async with pool.borrow(own.choice([None, 0.005])) as reactor:
            stream = reactor.of(own.choices(range(4), k=4)).then(partial(work, reactor, id(own)))
            await turns(own.randrange(4))
            await own.choice([stream.block, stream.any_of, stream.first, stream.aclose])()

    pool = {
        "bounded": lambda: ReactorPool.bounded([make(), make(), make()]),
        "synchronous": lambda: ReactorPool.synchronous(make()),
        "elastic": lambda: ReactorPool.elastic(make),
    }[kind]()
    async with pool:
        await storm(rng, visit, 120)
        await until(lambda: not pool.leased)
        assert (pool.idle, pool.waiting) == (len(reactors), 0)
        async with asyncio.timeout(20), contextlib.AsyncExitStack() as leases:
            for _ in reactors:
                reactor = await leases.enter_async_context(pool.borrow())
                meet = threading.Barrier(reactor.parallelism, timeout=20).wait
                await reactor.react(*[meet] * reactor.parallelism)
    assert ledger.breaches == []
    assert ledger.calls > 0


async def test_a_process_pool_recovers_from_a_storm():
    async def visit(own):
        slot = await pool.slot()
        try:
            await slot.call(*own.choice([(time.sleep, 0.005), (fail, "by design")]))
        finally:
            slot.release()

    async with ReactorPool.bounded([EagerReactor(2, on="process")]) as pool:
        await storm(random.Random(0), visit, 40)
        assert len(set(await pool.react(lambda reactor: reactor.react(*[os.getpid] * 8)))) <= 2
        assert (pool.idle, pool.leased, pool.waiting) == (1, 0, 0)

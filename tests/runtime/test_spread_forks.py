"""Forks of a task on another list, whose branches travel in chunks."""

import asyncio
import contextlib
import math
import os
import time
from collections import Counter, defaultdict

import attrs
import pytest

from asyncflow import (
    Machine,
    Retry,
    RunCancelled,
    RunFailed,
    Runtime,
    UsageError,
    add_branch,
    again,
    current,
    emit,
    fork,
    resource,
    sleep,
    wait,
)
from asyncflow.runtime.durable.spread.spread import Spread
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.testing import VirtualClock, crash_test
from asyncflow.testing.mortal import MortalStore
from asyncflow.tuning import DEFAULT
from tests.support import eventually, forever, kinds, reaches

pytestmark = pytest.mark.usefixtures("no_faults")

WIDE = 300
LATE = 250
"""A branch that travels with others."""


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def store(memory):
    return lambda: MemoryStore(memory)


def chunks(memory):
    return [run for run in memory.runs.values() if run.row.machine != "m"]


@pytest.mark.parametrize(("seconds", "width", "sent"), [(0, 3000, range(17, 100)), (0.04, 40, [40])])
async def test_short_branches_travel_by_the_hundred_and_long_ones_singly(start, memory, m, seconds, width, sent):
    keys = set()

    @m.task(task_list="far")
    async def work(number: int) -> tuple[int, str]:
        keys.add(current().idempotency_key)
        if seconds:
            await asyncio.sleep(seconds)
        return number, current().state

    @m.state
    async def main() -> list[tuple[int, str]]:
        return await fork(work, range(width))

    assert await (await start(m)).run(m) == [(number, f"main/fork:work#0/{number}") for number in range(width)]
    assert len(chunks(memory)) in sent
    assert len(keys) == width


async def test_each_branch_has_its_own_retries_timeout_and_failure(start, m, park_after):
    keys = defaultdict(list)

    @m.task(task_list="far", retry=Retry(attempts=2, delay=0), timeout=0.05, raises=KeyError)
    async def work(number: int) -> int:
        keys[number].append(current().idempotency_key)
        if number == LATE:
            raise KeyError(number)
        if number == LATE + 1 and current().attempt == 1:
            await forever()
        return number

    @m.state
    async def main() -> list[str]:
        return [repr(each) for each in await fork(work, range(WIDE), return_exceptions=True)]

    results = await (await start(m, park_after=park_after)).run(m)
    assert results == [f"KeyError({LATE})" if number == LATE else str(number) for number in range(WIDE)]
    assert {number for number, seen in keys.items() if len(seen) > 1} == {LATE + 1}
    assert len(set(keys[LATE + 1])) == 1


async def test_what_a_branch_and_its_calls_add_comes_back_with_that_branch(start, m):
    @m.task
    async def link(number: int) -> None:
        add_branch(visit, number + WIDE)
        if number == LATE:
            emit("found", number)

    @m.task(task_list="far")
    async def visit(number: int, is_first_round: bool = True) -> int:
        if number < WIDE and number % 50 == 0:
            await link(number)
        if number == LATE + 1 and is_first_round:
            add_branch(visit, 1000)
            add_branch(visit, 0)
            return again(number, False)
        return number

    @m.state
    async def main() -> list[int]:
        return [*sorted((await fork(visit, range(WIDE), identity=int))[WIDE:]), await wait("found")]

    assert await (await start(m)).run(m) == [*range(WIDE, 2 * WIDE, 50), 1000, LATE]


@pytest.mark.parametrize("use", ["quorum", "loop"])
async def test_results_do_not_wait_for_a_slow_neighbour_which_cleans_up_when_cancelled(start, m, use, park_after):
    tidied = []

    @m.task
    async def tidy(number: int) -> None:
        tidied.append(number)

    @m.task(task_list="far")
    async def work(number: int) -> int:
        if number == LATE:
            try:
                await sleep(3600)
            finally:
                if current().cancelled:
                    await tidy(number)
        return number

    @m.state
    async def main() -> list[int]:
        if use == "quorum":
            return await fork(work, range(WIDE), quorum=WIDE - 1)
        results = []
        async with contextlib.aclosing(aiter(fork(work, range(WIDE)))) as each:
            while len(results) < WIDE - 1:
                results.append(await anext(each))
        return results

    results = await (await start(m, park_after=park_after)).run(m)
    assert sorted(results) == [number for number in range(WIDE) if number != LATE]
    assert tidied == [LATE]


async def test_an_idle_worker_gets_a_share_of_a_chunk_that_turns_out_slow(start, m):
    slow, done = defaultdict(int), Counter()

    @m.task(task_list="far")
    async def work(number: int) -> None:
        done[number] += 1
        if number >= WIDE - 12:
            slow[resource(str)] += 1
            await eventually(lambda: len(slow) == 2)

    @m.state
    async def main() -> None:
        await fork(work, range(WIDE))

    run = await (await start(m, task_lists=["default"])).start(m)
    await start(m, task_lists=["far"], resources={str: "first"}, concurrency=2)
    await eventually(lambda: slow)
    await start(m, task_lists=["far"], resources={str: "second"}, concurrency=2)
    await run.result()
    assert done == dict.fromkeys(range(WIDE), 1)


async def test_branches_that_never_await_hand_back_the_rest_of_a_slow_chunk(start, m):
    places = set()

    @m.task(task_list="far")
    async def work(number: int) -> None:
        if number >= WIDE - 4:
            places.add(current().run.id)
            time.sleep(0.06)

    @m.state
    async def main() -> None:
        await fork(work, range(WIDE))

    await (await start(m)).run(m)
    assert len(places) >= 3


async def test_a_finished_branch_is_not_redone_when_its_worker_dies(start, memory, m):
    keys, doomed = defaultdict(list), MortalStore(memory, math.inf)

    @m.task(task_list="far")
    async def work(number: int) -> int:
        keys[number].append(current().idempotency_key)
        if number == LATE and not doomed.died.is_set():
            await forever()
        return number

    @m.state
    async def main() -> int:
        return sum(await fork(work, range(WIDE)))

    run = await (await start(m, task_lists=["default"])).start(m)
    async with Runtime(m, store=doomed, task_lists=["far"], grace=0) as worker:
        await eventually(lambda: len(keys) == WIDE)
        await (await worker.connection()).committer.drained()
        doomed._commits = 0
    await start(m, task_lists=["far"])
    assert await run.result() == sum(range(WIDE))
    assert {number: len(set(seen)) for number, seen in keys.items() if len(seen) > 1} == {LATE: 1}


@pytest.mark.parametrize("undoes", [False, True])
async def test_a_retry_goes_on_with_a_failed_branch_from_its_last_step(start, m, undoes):
    log, keys, broken = Counter(), defaultdict(set), {LATE, LATE + 1}

    @m.task
    async def note(text: str) -> None:
        log[text] += 1

    @m.task(task_list="far")
    async def work(number: int) -> int:
        keys[number].add(current().idempotency_key)
        if number == LATE:
            await note("charge")
        try:
            if number in broken:
                raise ValueError(number)
        except ValueError:
            if undoes and number == LATE:
                await note("refund")
            raise
        return number

    @m.state
    async def main() -> int:
        return sum(await fork(work, range(WIDE)))

    run = await (await start(m)).start(m)
    with pytest.raises(RunFailed):
        await run.result()
    assert LATE in {failure.item async for failure in run.failures()}
    broken.clear()
    if undoes:
        with pytest.raises(UsageError, match="may have undone"):
            await run.retry()
    await run.retry(force=undoes)
    assert await run.result() == sum(range(WIDE))
    assert log == {"charge": 1, **({"refund": 1} if undoes else {})}
    assert {len(each) for each in keys.values()} == {1}


async def test_a_branch_that_its_callers_failure_cancelled_goes_on_at_the_next_attempt(start, m):
    log, charged = Counter(), asyncio.Event()

    @m.task
    async def charge() -> None:
        log[current().idempotency_key] += 1

    @m.task(task_list="far")
    async def work(number: int) -> int:
        if number == LATE:
            await charge()
            if not charged.is_set():
                charged.set()
                await forever()
        return number

    @m.state(retry=Retry(attempts=2, delay=0))
    async def main() -> int:
        results = asyncio.ensure_future(fork(work, range(WIDE), key="all"))
        if current().attempt == 1:
            await charged.wait()
            raise ValueError
        return sum(await results)

    assert await (await start(m)).run(m) == sum(range(WIDE))
    assert list(log.values()) == [1]


async def test_a_forced_cancel_stops_the_chunks(start, memory, m):
    begun = []

    @m.task(task_list="far")
    async def work(number: int) -> None:
        if number >= LATE:
            begun.append(number)
            await forever()

    @m.state
    async def main() -> None:
        await fork(work, range(WIDE))

    run = await (await start(m)).start(m)
    await eventually(lambda: len(begun) == WIDE - LATE)
    await run.cancel(force=True)
    with pytest.raises(RunCancelled):
        await run.result()
    await eventually(lambda: {each.row.status for each in chunks(memory)} == {"completed", "cancelled"})


async def test_shared_is_stored_once_and_read_once_by_a_worker(start, memory, m):
    model, reads = os.urandom(100_000).hex(), []

    class Watched(MemoryStore):
        async def read(self, id, *args):
            reads.append(id)
            return await super().read(id, *args)

    @m.task(task_list="far")
    async def score(number: int, given: str) -> bool:
        return given == model

    @m.state
    async def main() -> list[bool]:
        return await fork(score, range(40), model)

    await start(m, task_lists=["far"], store=Watched(memory))
    assert await (await start(m, task_lists=["default"])).run(m, id="x") == [True] * 40
    stored = [await MemoryStore(memory).read(id, 1, 10_000, False) for id in memory.runs]
    assert sum(len(batch.body) for batches in stored for batch in batches) < 1.5 * len(model)
    assert reads.count("x") == 1


async def test_a_chunk_that_new_code_cannot_continue_is_found_by_check_and_freed_by_a_rollback(start, store):
    def release(step):
        m = Machine("m")

        @m.task(name=step)
        async def prepare() -> None: ...

        @m.task(task_list="far")
        async def work(number: int) -> int:
            if number == LATE:
                await prepare()
                await sleep(60)
            return number

        @m.state
        async def main() -> int:
            return sum(await fork(work, range(WIDE)))

        return m

    old, new, clock = release("old"), release("new"), VirtualClock()
    async with Runtime(old, store=store(), clock=clock) as runtime:
        await runtime.start(old, id="x")
        await clock.advance(1)
    assert [each async for each in Runtime(old, store=store(), clock=clock).check()] == []
    assert [each.id async for each in Runtime(new, store=store(), clock=clock).check()] == ["x"]
    run = await (await start(new, clock=clock)).get("x")
    await clock.advance(60)
    assert "is blocked" in (await run.describe()).reason
    await start(old, clock=clock)
    await reaches(run, "completed")
    assert await run.result() == sum(range(WIDE))


async def test_the_result_is_the_same_whichever_commit_is_lost(m):
    @m.task(task_list="far")
    async def work(number: int) -> int:
        if number == 2:
            await sleep(60)
            add_branch(work, 100)
        return number

    @m.state
    async def main() -> list[int]:
        return await fork(work, range(4))

    assert await crash_test(m, tuning=attrs.evolve(DEFAULT, first_chunk=3)) == [*range(4), 100]


async def test_branches_that_an_earlier_release_gave_runs_of_their_own_go_on_with_those(start, store, m, monkeypatch):
    keys, is_earlier = Counter(), True

    @m.task
    async def charge() -> None:
        keys[current().idempotency_key] += 1

    @m.task(task_list="far")
    async def work(number: int) -> int:
        await charge()
        if is_earlier:
            await sleep(60)
        return number

    @m.state
    async def main() -> int:
        return sum(await fork(work, range(20), limit=4))

    clock = VirtualClock()
    with monkeypatch.context() as patched:
        patched.setattr(Spread, "take", lambda *_: False)
        async with Runtime(m, store=store(), clock=clock) as runtime:
            await (await runtime.start(m, id="x")).until_waiting()
    is_earlier = False
    run = await (await start(m, clock=clock)).get("x")
    assert await run.result() == sum(range(20))
    assert list(keys.values()) == [1] * 20
    recorded = Counter([kind for kind, _ in await kinds(run)])
    assert recorded["spawned"] == 4 and recorded["sent"] > 0


async def test_a_branch_that_kills_its_worker_comes_to_be_blocked_alone(start, memory, m):
    @m.task(task_list="far")
    async def work(number: int) -> None:
        if number == 3:
            doomed._commits = 0
            doomed.died.set()
            await forever()

    @m.state
    async def main() -> None:
        await fork(work, range(8))

    async def is_cornered():
        reason = (await run.describe()).reason or ""
        return "7 finished" in reason and "may be what kills the process" in reason

    async def is_over():
        return doomed.died.is_set() or await is_cornered()

    run = await (await start(m, task_lists=["default"], tuning=attrs.evolve(DEFAULT, first_chunk=8))).start(m)
    while not await is_cornered():
        async with Runtime(m, store=(doomed := MortalStore(memory, math.inf)), task_lists=["far"], grace=0):
            await eventually(is_over)
    assert [each.row.status for each in chunks(memory)].count("blocked") == 1


async def test_a_fork_waits_visibly_for_a_list_that_nobody_serves(start, m):
    @m.task(task_list="far")
    async def work(number: int) -> int:
        return number

    @m.state
    async def main() -> list[int]:
        return await fork(work, range(3))

    run = await (await start(m, task_lists=["default"])).start(m)
    reason = (await reaches(run, "waiting")).reason
    assert "a worker on the task list 'far'" in reason
    assert "is running" not in reason
    await start(m, task_lists=["far"])
    assert await run.result() == [0, 1, 2]

"""Forks and joins."""

import asyncio
import itertools
from collections import Counter

import pytest

from asyncflow import Machine, Retry, RunFailed, TaskFailed, add_branch, current, fork, sleep, timeout
from asyncflow.tuning import Tuning
from tests.support import eventually, forever, reaches

AGAIN = Retry(attempts=3, delay=0)


def doubling(log=None, fails=()):
    m = Machine("m")

    @m.task
    async def double(n: int, by: int = 2) -> int:
        if log is not None:
            log.append(n)
        await asyncio.sleep(0.002 * (n % 3))
        if n in fails:
            raise ValueError(f"bad {n}")
        return by * n

    return m, double


async def numbers(count):
    for n in range(count):
        await asyncio.sleep(0)
        yield n


async def test_results_come_in_item_order_from_every_kind_of_source(start):
    m, double = doubling()

    @m.state
    async def main() -> list[list[int]]:
        sources = [range(12), list(range(12)), iter(range(12)), numbers(12), tuple(range(12)), dict.fromkeys(range(12))]
        return [await fork(double, source, 3, limit=5) for source in sources] + [await fork(double, []) for _ in "abc"]

    assert await (await start(m)).run(m) == [list(range(0, 36, 3))] * 6 + [[]] * 3


async def test_a_join_waits_for_branches_that_are_still_being_added(start):
    m, joined = Machine("m"), []

    @m.task
    async def link(n: int) -> None:
        add_branch(visit, n)

    @m.task
    async def label(n: int) -> str:
        return f"label {n}"

    @m.task
    async def visit(n: int) -> int:
        await asyncio.sleep(0.001 * n)
        await link(n + 2) if n < 6 else add_branch(label, n)
        return n

    @m.state
    async def main() -> None:
        joined.append(await fork(visit, [0, 1], limit=1))

    await (await start(m)).run(m)
    [results] = joined
    assert results[:2] == [0, 1]
    assert sorted(map(str, results)) == [*"01234567", "label 6", "label 7"]


async def test_a_retried_branch_adds_nothing_twice(start):
    m, visits = Machine("m"), Counter()

    @m.task
    async def link(path: str) -> None:
        add_branch(visit, path + "r")

    @m.task(retry=AGAIN)
    async def visit(path: str) -> str:
        visits[path] += 1
        if len(path) < 5:
            add_branch(visit, path + "l")
            await link(path)
        assert path != "lr" or current().attempt == 3
        return path

    @m.state
    async def main() -> list[str]:
        return await fork(visit, [""])

    result = await (await start(m)).run(m)
    assert len(result) == len(set(result)) == 63
    assert visits.pop("lr") == 3
    assert set(visits.values()) == {1}


async def test_identity_drops_first_and_added_items_alike(start):
    m = Machine("m")

    @m.task
    async def visit(n: int) -> int:
        add_branch(visit, n * 2 % 11)
        add_branch(visit, n + 100) if n < 100 else None
        return n % 100

    @m.state
    async def main() -> list[int]:
        return sorted(await fork(visit, [1, 101, 1, 2], identity=lambda n: n % 100))

    assert await (await start(m)).run(m) == list(range(1, 11))


async def test_add_branch_outside_a_join_raises(start):
    m, double = doubling()

    @m.state
    async def main() -> None:
        add_branch(double, 1)

    with pytest.raises(RunFailed, match="not inside a fork"):
        await (await start(m)).run(m)


async def test_failures_take_their_place_or_fail_the_run_until_retried(start):
    log, fails = [], {10, 50, 90}
    m, double = doubling(log, fails)

    @m.state
    async def main(tolerate: bool) -> list[int | str]:
        results = await fork(double, range(100), return_exceptions=tolerate, limit=20)
        return [each.message if isinstance(each, TaskFailed) else each for each in results]

    runtime = await start(m)
    assert await runtime.run(m, True) == [f"bad {n}" if n in fails else 2 * n for n in range(100)]
    log.clear()
    run = await runtime.start(m, False)
    with pytest.raises(RunFailed, match="bad 10"):
        await run.result()
    assert 20 <= len(log) < 50
    fails.clear()
    await run.retry()
    assert await run.result() == list(range(0, 200, 2))
    assert sorted(log) == sorted([*range(100), 10])


async def test_a_quorum_takes_the_first_successes_and_cancels_the_rest(start):
    m, cancelled = Machine("m"), []

    @m.task
    async def ask(n: int) -> int:
        assert n != 1
        try:
            await (forever() if n in (0, 3) else asyncio.sleep(0.001))
        except asyncio.CancelledError:
            cancelled.append(n)
            raise
        return n

    @m.state(retry=AGAIN)
    async def main(items: list[int]) -> list[int]:
        results = await fork(ask, items, quorum=2)
        assert current().attempt > 1
        return results

    runtime = await start(m)
    assert await runtime.run(m, [0, 1, 2, 3, 4]) == [2, 4]
    assert sorted(cancelled) == [0, 3]
    for items, error in ([1, 2], "AssertionError"), ([2], "QuorumNotReached"):
        with pytest.raises(RunFailed, match=error):
            await runtime.run(m, items)


async def test_a_paged_source_that_breaks_is_read_again_and_each_item_joins_once(start):
    log, fetched = [], []
    m, double = doubling(log)

    @m.task
    async def fetch(page: int) -> list[int]:
        fetched.append(page)
        return list(range(page * 10, page * 10 + 10))

    async def pages(attempt):
        for page in range(5):
            if page == 2 and attempt == 1:
                await eventually(lambda: log)  # work has begun before the source has ended
                raise ConnectionError
            for item in await fetch(page):
                yield item

    @m.state(retry=AGAIN)
    async def main() -> list[int]:
        results = await fork(double, pages(current().attempt), limit=4)
        assert await fetch(99) and current().attempt == 3
        return results

    assert await (await start(m)).run(m) == list(range(0, 100, 2))
    assert sorted(log) == list(range(50))
    assert fetched == [0, 1, 2, 3, 4, 99]


async def test_an_exhausted_async_source_is_never_pulled_again(start):
    m, double = doubling()
    pulls = []

    async def source():
        pulls.append(True)
        for number in range(3):
            yield number

    @m.state
    async def main() -> list[int]:
        results = await fork(double, source())
        await sleep(0.01)
        return results

    assert await (await start(m, park_after=0)).run(m) == [0, 2, 4]
    assert len(pulls) == 1


@pytest.mark.parametrize("identity", [None, int])
@pytest.mark.parametrize("changed", [[5, 4, 3, 2, 1, 0], [0]])
async def test_a_half_read_source_that_changed_blocks_unless_it_has_an_identity(start, identity, changed):
    m, items, log = Machine("m"), [list(range(6))], []

    @m.task
    async def visit(n: int) -> int:
        log.append(n)
        if log == [0, 1, 2]:
            await forever()
        return n

    @m.state
    async def main() -> list[int]:
        return sorted(await fork(visit, iter(items[0]), limit=1, identity=identity))

    first = await start(m)
    await first.start(m, id="x")
    await eventually(lambda: len(log) == 3)
    await first.aclose()
    items[0] = changed
    run = await (await start(m)).get("x")
    if identity:
        assert await run.result() == sorted({0, 1, 2, *changed})
    else:
        assert "ReplayMismatch" in (await reaches(run, "blocked")).reason


async def test_iterating_gives_results_as_they_finish_and_again_in_that_order(start):
    log, seen = [], []
    m, double = doubling(log)

    @m.state(retry=AGAIN)
    async def main() -> None:
        seen.append([])
        async with timeout(60):
            async for result in fork(double, range(40), limit=8):
                seen[-1].append(result)
                assert len(seen[-1]) < 15 or current().attempt > 1
        assert current().attempt == 3

    await (await start(m)).run(m)
    assert seen[1] == seen[2] != sorted(seen[2]) == list(range(0, 80, 2))
    assert seen[0] == seen[1][:15]


async def test_leaving_the_loop_cancels_the_rest_and_closes_the_source(start, park_after):
    m, log = Machine("m"), []

    @m.task
    async def visit(n: int) -> int:
        try:
            await (asyncio.sleep(0) if n == 2 else forever())
        finally:
            log.append(n)
        return n

    async def endless():
        try:
            for n in itertools.count():
                yield n
        finally:
            log.append("closed")

    @m.state
    async def main() -> int:
        async for result in fork(visit, endless(), limit=3):
            first = result
            break
        await sleep(0.02)
        return first

    assert await (await start(m, park_after=park_after)).run(m) == 2
    assert {0, 1, 2, "closed"} <= set(log)
    assert len(log) == len(set(log)) <= 5


async def test_a_slow_consumer_holds_back_the_source(start):
    log = []
    m, double = doubling(log)

    @m.state
    async def main() -> int:
        async for _ in fork(double, itertools.count(), limit=4):
            await asyncio.sleep(0.1)
            return len(log)

    assert await (await start(m)).run(m) <= 10


async def test_a_limit_is_kept_and_kept_full(start):
    m, active, full = Machine("m"), set(), asyncio.Barrier(50)

    @m.task
    async def visit(n: int) -> int:
        active.add(n)
        await full.wait()  # opens only if all fifty places are in use
        width = len(active)
        active.remove(n)
        return width

    @m.state
    async def main() -> int:
        return max(await fork(visit, range(1000), limit=50))

    assert await (await start(m)).run(m) == 50


@pytest.mark.parametrize("concurrency", [1, 20])
async def test_nested_forks_finish_with_few_slots_and_few_resident_branches(start, concurrency):
    m, most = Machine("m"), [0]

    @m.task
    async def leaf(n: int, row: int) -> int:
        most[0] = max(most[0], len(asyncio.all_tasks()))
        return row * 40 + n

    @m.task
    async def row(n: int) -> int:
        return sum(await fork(leaf, range(40), n))

    @m.state
    async def main() -> int:
        return sum(await fork(row, range(40)))

    assert await (await start(m, concurrency=concurrency, tuning=Tuning(window=1))).run(m) == sum(range(1600))
    assert most[0] < 20 + 8 * concurrency


async def test_endless_forks_do_not_starve_the_crowd_beside_them(start):
    m, finished, under_way = Machine("m"), [], asyncio.Event()

    @m.task
    async def leaf(n: int) -> int:
        if n == 200:
            under_way.set()
        return n

    @m.task
    async def row(n: int) -> None:
        if n < 3:
            await fork(leaf, itertools.takewhile(lambda _: len(finished) < 7, itertools.count()))
        else:
            await under_way.wait()
            finished.append(await fork(leaf, range(3)))

    @m.state
    async def main() -> None:
        await fork(row, range(10))

    await (await start(m, concurrency=20, tuning=Tuning(window=1))).run(m)
    assert finished == [[0, 1, 2]] * 7


async def test_branches_have_keys_of_their_own_that_survive_a_retry(start):
    m, keys = Machine("m"), []

    @m.task(retry=AGAIN)
    async def visit(n: int) -> None:
        keys.append(current().idempotency_key)
        assert current().attempt > 1

    @m.state
    async def main() -> None:
        await fork(visit, [7, 7, 7])
        await fork(visit, [7])

    runtime = await start(m)
    await runtime.run(m), await runtime.run(m)
    assert list(Counter(keys).values()) == [2] * 8


async def test_bad_items_and_options_are_named(start):
    m, double = doubling()

    @m.state
    async def main(case: int) -> None:
        await [
            lambda: fork(double, [1, "two"]),
            lambda: fork(double, [1], limit=0),
            lambda: fork(double, 5),
            lambda: fork(double.fn, [1]),
        ][case]()

    runtime = await start(m)
    for case, message in enumerate(["item 1 .*expected int", "limit must be", "must be an iterable", "is not a task"]):
        with pytest.raises(RunFailed, match=message):
            await runtime.run(m, case)

"""What a fork gives on a rerun or after a retry, and how much of it a crash can repeat."""

import asyncio
import contextlib
import logging
import sqlite3
from itertools import islice

import pytest

from asyncflow import Machine, Runtime, TaskFailed, UsageError, add_branch, fork, sleep, wait
from tests.runtime.errands import Errands, failure, in_memory, redeployed, stopped
from tests.support import eventually


async def listed(e, words):
    return await fork(e.do, words, limit=2)


async def streamed(e, words):
    return sorted([result async for result in fork(e.do, words, limit=2)])


@pytest.mark.parametrize("send", [listed, streamed])
async def test_batches_from_one_iterator_take_each_item_once(send):
    async def body(e):
        words, results = iter("abcdefg"), []
        while batch := await send(e, islice(words, 3)):
            results.append("".join(batch))
            await sleep(60)
        return results

    assert await Errands(body).survives("abcdefg") == ["ABC", "DEF", "G"]


@pytest.mark.parametrize("how", ["quorum", "break", "failure"])
async def test_a_fork_that_stopped_early_leaves_its_iterator_where_it_did(start, how):
    rests = []

    async def body(e):
        words = iter("abcdefghij")
        if how == "break":
            async for _ in fork(e.do, words, limit=2):
                break
        else:
            with contextlib.suppress(TaskFailed):
                await fork(e.do, words, limit=2, quorum=1 if how == "quorum" else None)
        await sleep(0)
        rests.append("".join(words))
        await wait("go")

    e = Errands(body)
    e.broken.update("b" if how == "failure" else "")
    await (await redeployed(start, e, e)).result()
    assert len(rests) > 1
    assert len(set(rests)) == 1
    assert rests[0].endswith("j")


async def test_forks_within_forks_read_their_generators_again():
    async def body(e):
        return await fork(spell, ["ab", "cd"])

    e = Errands(body)

    @e.machine.task
    async def spell(word: str) -> dict[str, str]:
        seen = []
        results = await fork(e.do, (seen.append(letter) or letter for letter in word))
        await sleep(60)
        return dict(zip(seen, results, strict=True))

    assert await e.survives("abcd") == [{"a": "A", "b": "B"}, {"c": "C", "d": "D"}]


def pairing(words, **options):
    async def body(e):
        results = await fork(e.do, words, **options)
        await wait("go")
        return [result if isinstance(result, str) else "failed" for result in results]

    return Errands(body)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("kind", [list, tuple])
async def test_the_same_items_in_another_order_get_their_results_in_that_order(start, caplog, kind):
    old, new = pairing(kind("abac"), return_exceptions=True), pairing(kind("caab"), return_exceptions=True)
    old.broken.add("b")
    assert await (await redeployed(start, old, new)).result() == ["C", "A", "A", "failed"]
    assert (new.done, warnings(caplog)) == ([], [])


@in_memory
async def test_a_reordered_list_lines_up_while_its_branches_are_unfinished(start):
    def release(words):
        e = Errands(lambda e: fork(step, list(words)))

        @e.machine.task
        async def step(word: str) -> str:
            if word == "b":
                await wait("go")
            return word.upper()

        return e

    assert await (await redeployed(start, release("abc"), release("bca"))).result() == ["B", "C", "A"]


@pytest.mark.parametrize("words", ["axc", "ab", "abcd"])
@in_memory
async def test_other_items_get_the_recorded_results_and_a_warning(start, caplog, words):
    new = pairing(list(words))
    assert await (await redeployed(start, pairing(list("abc")), new)).result() == ["A", "B", "C"]
    assert new.done == []
    assert "fork:do#0" in warnings(caplog)[0]


@pytest.mark.parametrize(("identity", "rest"), [(None, "cd"), (str, "axcd")])
@in_memory
async def test_reading_again_stops_at_a_difference_and_an_identity_spares_it(start, identity, rest):
    words = iter("axcd")
    old, new = pairing(iter("abcd"), identity=identity), pairing(words, identity=identity)
    assert await (await redeployed(start, old, new)).result() == ["A", "B", "C", "D"]
    assert "".join(words) == rest


@pytest.mark.parametrize("kind", [set, frozenset])
@in_memory
async def test_a_set_is_refused_only_where_results_could_be_mispaired(start, kind):
    async def body(e):
        with pytest.raises(UsageError, match=r"sorted\("):
            await fork(e.do, kind("xy"))
        await fork(quietly, kind("ab"))
        return await streamed(e, kind("cd"))

    e = Errands(body)

    @e.machine.task
    async def quietly(word: str) -> None:
        await e.do(word)

    assert await (await start(e.machine)).run(e.machine) == ["C", "D"]
    assert sorted(e.done) == list("abcd")


@in_memory
async def test_failures_are_never_paired_with_other_members_of_a_set(start):
    async def body(e):
        numbers = {8, 1}  # which iterates in that order
        try:
            results = await fork(check, numbers, return_exceptions=True)
        except UsageError:
            return [8]
        return [number for number, result in zip(numbers, results, strict=True) if result is not None]

    e = Errands(body)

    @e.machine.task
    async def check(number: int) -> None:
        assert number != 8

    assert await (await start(e.machine)).run(e.machine) == [8]


async def raise_the_first(e):
    results = await fork(e.do, list("abcd"), return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            await e.alert("down")
            raise result
    return results


async def raise_a_group(e):
    results = await fork(e.do, iter("abcd"), return_exceptions=True)
    if failures := [result for result in results if isinstance(result, Exception)]:
        await e.alert("down")
        raise ExceptionGroup("some failed", failures)
    return results


async def raise_from_the_last(e):
    results = await fork(e.do, list("abcd"), return_exceptions=True)
    if failures := [result for result in results if isinstance(result, Exception)]:
        await e.alert("down")
        raise RuntimeError(f"{len(failures)} failed") from failures[-1]
    return results


async def raise_in_the_loop(e):
    results = []
    async for result in fork(e.do, list("abcd"), return_exceptions=True, limit=2):
        if isinstance(result, Exception):
            await e.alert("down")
            raise result
        results.append(result)
    return sorted(results)


async def raise_after_the_loop(e):
    results = [result async for result in fork(e.do, list("abcd"), return_exceptions=True)]
    if failures := [result for result in results if isinstance(result, Exception)]:
        await e.alert("down")
        raise failures[-1]
    return sorted(results)


@pytest.mark.parametrize(
    "body", [raise_the_first, raise_a_group, raise_from_the_last, raise_in_the_loop, raise_after_the_loop]
)
async def test_retry_reopens_branches_whose_failures_were_taken_as_results_and_raised(body):
    async def drive(run):
        await failure(run)
        e.broken.clear()
        await run.retry()

    e = Errands(body)
    e.broken.update("bd")
    assert await e.survives([*"abcd", "down"], drive=drive) == list("ABCD")


async def test_raised_branches_are_reopened_in_forks_within_forks_and_may_add_more():
    async def strictly(forked):
        results = await forked
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    async def drive(run):
        await failure(run)
        e.broken.clear()
        await run.retry()

    e = Errands(lambda e: strictly(fork(spell, ["ab", "cd"], return_exceptions=True)))

    @e.machine.task
    async def spell(word: str) -> list[str]:
        return await strictly(fork(visit, list(word), return_exceptions=True))

    @e.machine.task
    async def visit(letter: str) -> str:
        if letter == "c":
            add_branch(e.do, "added")
        return await e.do(letter)

    e.broken.update("ac")
    assert await e.survives([*"abcd", "added"], drive=drive) == [["A", "B"], ["C", "D", "ADDED"]]


@pytest.mark.parametrize(("identity", "status"), [(None, "blocked"), (str, "completed")])
@in_memory
async def test_a_sources_own_calls_are_checked_unless_it_has_an_identity(start, identity, status):
    def release(task):
        async def pages(e):
            yield await getattr(e, task)("a")
            await wait("go")

        return Errands(lambda e: fork(e.in_thread, pages(e), identity=identity))

    new = release("other")
    assert (await stopped(await redeployed(start, release("do"), new))).status == status
    assert new.done == ([] if identity is None else ["a"])


@in_memory
async def test_failures_that_were_taken_as_results_and_not_raised_stay(start):
    async def body(e):
        results = await fork(e.do, list("ab"), return_exceptions=True)
        return [await e.do("c"), [isinstance(result, TaskFailed) for result in results]]

    e = Errands(body)
    e.broken.update("bc")
    run = await (await start(e.machine)).start(e.machine)
    await failure(run)
    e.broken.clear()
    await run.retry()
    assert (await run.result(), e.done) == (["C", [False, True]], ["a", "c"])


@in_memory
async def test_a_retried_loop_over_a_fork_saves_each_result_once(start, park_after):
    async def body(e):
        async for result in fork(e.do, list("abcd"), return_exceptions=True, limit=1):
            if isinstance(result, Exception):
                raise result
            await e.other(result)

    e = Errands(body)
    e.broken.add("b")
    run = await (await start(e.machine, park_after=park_after)).start(e.machine)
    await failure(run)
    e.broken.clear()
    await run.retry()
    assert (await stopped(run)).status == "completed"
    assert sorted(e.effects) == list("ABCDabcd")


@pytest.mark.parametrize(
    ("limit", "seconds", "most"), [(2, 0, 256 + 2), (50, 0, 800 + 50), (None, 0, 2000 + 1000), (2, 0.05, 16)]
)
async def test_a_stalled_store_stops_a_fork_before_much_awaits_its_commit(tmp_path, limit, seconds, most):
    m, begun, running, stalled = Machine("m"), [], set(), True
    outsider = sqlite3.connect(tmp_path / "runs.db", isolation_level=None)

    @m.task
    async def send(number: int) -> None:
        if number == 0:
            outsider.execute("BEGIN IMMEDIATE")
        begun.append(number)
        running.add(number)
        await asyncio.sleep(seconds * stalled)
        running.remove(number)

    @m.state
    async def main() -> int:
        return len(await fork(send, range(most + 500), limit=limit))

    async def has_stopped():
        before = len(begun)
        for _ in range(50):
            await asyncio.sleep(0)
        return 0 < before == len(begun) and not running

    async with Runtime(m, store=f"sqlite:///{tmp_path}/runs.db") as runtime:
        with contextlib.closing(outsider):
            run = await runtime.start(m)
            await eventually(has_stopped)
            assert len(begun) <= most
        stalled = False
        assert await run.result() == len(begun) == most + 500

"""`keyed`: calls from any asyncio task of a state, counted and checked within a name."""

import asyncio

import anyio
import pytest

from asyncflow import Retry, UsageError, current, fork, keyed, now, patched, sleep, timeout, wait
from tests.runtime.errands import Errands, failure, in_memory, redeployed, stopped


async def tool(e, name, seconds):
    with keyed(name):
        began = await now()
        async with timeout(3600):
            first = await e.do(f"{name}1")
            await sleep(seconds)
        rest = await asyncio.gather(e.do(f"{name}2"), fork(e.do, [f"{name}3"]))
        return [first, *rest, (await now() - began).seconds]


@pytest.mark.parametrize("style", ["gather", "anyio"])
async def test_helper_tasks_keep_their_own_results_whichever_goes_first(style):
    async def body(e):
        if style == "gather":
            return await asyncio.gather(tool(e, "a", 20), tool(e, "b", 10))
        results = {}

        async def keep(name, seconds):
            results[name] = await tool(e, name, seconds)

        async with anyio.create_task_group() as group:
            group.start_soon(keep, "a", 20)
            group.start_soon(keep, "b", 10)
        return [results["a"], results["b"]]

    results = await Errands(body).survives(["a1", "a2", "a3", "b1", "b2", "b3"])
    assert results == [["A1", "A2", ["A3"], 20], ["B1", "B2", ["B3"], 10]]


async def test_names_nest_and_a_name_used_again_counts_on():
    async def body(e):
        results = []
        for word in "ab":
            with keyed("outer"):
                results.append(await asyncio.create_task(inner(e, word)))
                results.append(await e.do(word * 2))
        await sleep(60)
        return [*results, await e.do("c")]

    async def inner(e, word):
        with keyed("inner"):
            return await e.do(word)

    assert await Errands(body).survives(["a", "aa", "b", "bb", "c"]) == ["A", "AA", "B", "BB", "C"]


def tools(**tasks):
    """For each name, the task that it calls before all wait."""

    async def use(e, name):
        with keyed(name):
            return await getattr(e, tasks[name])(name)

    async def body(e):
        results = await asyncio.gather(*[use(e, name) for name in tasks])
        await wait("go")
        return results

    return Errands(body)


@in_memory
async def test_calls_are_checked_within_a_name(start):
    new = tools(a="do", b="other")
    found = await stopped(await redeployed(start, tools(a="do", b="do"), new))
    assert (found.status, new.done) == ("blocked", [])
    assert "b/other#0" in found.reason
    assert "b/do#0" in found.reason


@in_memory
async def test_names_may_come_in_another_order_and_a_new_one_is_new_work(start):
    new = tools(c="do", b="do", a="do")
    assert await (await redeployed(start, tools(a="do", b="do"), new)).result() == ["C", "B", "A"]
    assert new.done == ["c"]


@in_memory
async def test_rematch_finds_calls_whose_names_have_changed(start):
    def release(name, first):
        async def body(e):
            await getattr(e, first)(first)
            with keyed(name):
                result = await e.do("a")
            await wait("go")
            return result

        return Errands(body)

    new = release("new", "other")
    run = await redeployed(start, release("old", "do"), new)
    assert (await stopped(run)).status == "blocked"
    await run.retry(rematch=True)
    assert (await run.result(), new.done) == ("A", ["other"])


async def test_a_failure_in_one_name_lets_the_others_go_on_at_the_retry():
    async def steady(e):
        with keyed("steady"):
            await e.do("a")
            await sleep(60)
            return await patched("p") and await e.do("b")

    async def flaky(e):
        with keyed("flaky"):
            await sleep(30)
            if current().attempt == 1:
                raise ConnectionError
            return await e.do("c")

    async def body(e):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(steady(e)), group.create_task(flaky(e))]
        return [task.result() for task in tasks]

    assert await Errands(body, retry=Retry(delay=0)).survives("abc") == ["B", "C"]


async def one_name_twice(e):
    await asyncio.gather(tool(e, "a", 60), tool(e, "a", 60))


async def an_inherited_name(e):
    async def helper():
        await e.do("a")

    with keyed("a"):
        await asyncio.create_task(helper())


async def on_a_thread(e):
    await asyncio.to_thread(keyed, "a")


@pytest.mark.parametrize(
    ("body", "message"),
    [(one_name_twice, "two asyncio tasks at once"), (an_inherited_name, "keyed(name)"), (on_a_thread, "loop")],
)
@in_memory
async def test_what_could_mix_up_the_count_is_refused(start, body, message):
    e = Errands(body)
    found = await failure(await (await start(e.machine)).start(e.machine))
    assert found.type == "UsageError"
    assert message in found.message


async def test_outside_a_run_keyed_does_nothing_and_now_is_refused():
    with keyed("a"), pytest.raises(UsageError, match="now"):
        await now()
    with pytest.raises(ValueError, match="keyed"):
        keyed("")

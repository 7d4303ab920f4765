"""No new call begins ahead of a recorded one, and code that makes the recorded calls is never held up."""

import asyncio
import contextlib
import itertools
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from asyncflow import Machine, Retry, RunCancelled, add_branch, child, current, fork, now, patched, sleep, timeout, wait
from asyncflow.testing import VirtualClock
from tests.runtime.errands import Errands, failure, in_memory, redeployed, stopped
from tests.support import eventually, forever


def then_waits(calls):
    async def body(e):
        await calls(e)
        await wait("go")
        return await e.do("last")

    return Errands(body)


async def in_turn(*calls):
    for call in calls:
        await call()


async def in_a_group(*calls):
    async with asyncio.TaskGroup() as group:
        for call in calls:
            group.create_task(call)


async def streamed(forked):
    return [result async for result in forked]


CHANGES = {
    "another task": lambda e: e.other("a"),
    "on a thread": lambda e: e.in_thread("a"),
    "on a task list": lambda e: e.afar("a"),
    "a fork": lambda e: fork(e.do, ["a"]),
    "a loop over a fork": lambda e: streamed(fork(e.do, ["a"])),
    "a child": lambda e: child("m"),
    "inserted": lambda e: in_turn(lambda: e.other("new"), lambda: e.do("a")),
    "appended before the wait": lambda e: in_turn(lambda: e.do("a"), lambda: e.do("new")),
    "gathered": lambda e: asyncio.gather(e.other("new"), e.do("a")),
    "in a task group": lambda e: in_a_group(e.do("a"), e.other("new")),
}


@pytest.mark.parametrize("change", CHANGES)
@in_memory
async def test_a_new_call_ahead_of_a_recorded_one_blocks_before_its_effect(start, change):
    old, new = then_waits(lambda e: e.do("a")), then_waits(CHANGES[change])
    run = await redeployed(start, old, new)
    found = await stopped(run)
    assert (found.status, new.done) == ("blocked", [])
    assert "ReplayMismatch" in found.reason
    assert "'do#0'" in found.reason or "'wait:go#0'" in found.reason
    assert [info.id async for info in (await start(old.machine)).runs()] == ["x"]


async def test_a_mismatch_names_both_calls_and_loses_nothing(start):
    old, new = then_waits(lambda e: e.do("a")), then_waits(lambda e: e.other("a"))
    first = await start(old.machine)
    await (await first.start(old.machine, id="x")).until_waiting()
    await first.aclose()
    second = await start(new.machine)
    await (await second.get("x")).signal("go")
    reason = (await stopped(await second.get("x"))).reason
    assert all(part in reason for part in ("other#0", "do#0", "patched", "rematch=True"))
    await second.aclose()
    assert await (await (await start(old.machine)).get("x")).result() == "LAST"
    assert (old.done, new.done) == (["a", "last"], [])


@pytest.mark.parametrize("words", ["xab", "axb"])
@in_memory
async def test_a_call_that_an_insertion_has_moved_to_a_new_key_is_not_repeated(start, words):
    def release(words):
        return Errands(lambda e: asyncio.gather(*map(e.do, words), wait("go")))

    new = release(words)
    found = await stopped(await redeployed(start, release("ab"), new))
    assert (found.status, new.done) == ("blocked", [])


@in_memory
async def test_a_replacement_within_a_gather_blocks_though_the_last_call_is_made(start):
    old = Errands(lambda e: asyncio.gather(e.do("a"), wait("go")))
    new = Errands(lambda e: asyncio.gather(e.other("a"), wait("go")))
    assert ((await stopped(await redeployed(start, old, new))).status, new.done) == ("blocked", [])


@pytest.mark.parametrize("where", ["call", "branch", "inner branch", "task list", "child"])
@in_memory
async def test_calls_are_checked_at_every_depth(start, where):
    def release(renamed):
        e = Errands(lambda e: ways[where]())
        kid = Machine("kid")

        async def step(_: int = 0) -> None:
            await (e.other if renamed else e.do)("a")
            await sleep(60)

        local, afar = e.machine.task(step), e.machine.task(name="far", task_list="far")(step)
        kid.state(step)

        @e.machine.task
        async def outer(_: int) -> None:
            await fork(local, [1])

        ways = {
            "call": local,
            "branch": lambda: fork(local, [1]),
            "inner branch": lambda: fork(outer, [1]),
            "task list": afar,
            "child": lambda: child(kid),
        }
        return e, kid

    clock, (old, old_kid), (new, new_kid) = VirtualClock(), release(False), release(True)
    first = await start(old.machine, old_kid, clock=clock)
    await (await first.start(old.machine, id="x")).until_waiting()
    await first.aclose()
    second = await start(new.machine, new_kid, clock=clock)
    await clock.advance(61)
    assert (await (await second.get("x")).describe()).status != "completed"
    assert new.done == []
    await second.aclose()
    await (await (await start(old.machine, old_kid, clock=clock)).get("x")).result()
    assert old.done == ["a"]


SAFE = {
    "left out": (lambda e: sleep(0), []),
    "an explicit key": (lambda e: in_turn(lambda: e.do.options(key="k")("new"), lambda: e.do("a")), ["new"]),
    "a harmless task": (lambda e: in_turn(lambda: e.alert("new"), lambda: e.do("a")), ["new"]),
    "a harmless fork": (lambda e: in_turn(lambda: fork(e.alert, ["new"]), lambda: e.do("a")), ["new"]),
    "a timer": (lambda e: in_turn(lambda: sleep(0), now, lambda: e.do("a")), []),
}


@pytest.mark.parametrize("change", SAFE)
@in_memory
async def test_what_is_never_checked_goes_on(start, change):
    def release(calls):
        return Errands(lambda e: in_turn(lambda: calls(e), lambda: wait("go"), lambda: e.other("last")))

    calls, effects = SAFE[change]
    new = release(calls)
    await (await redeployed(start, release(lambda e: e.do("a")), new)).result()
    assert new.done == [*effects, "last"]


@in_memory
async def test_timers_harmless_tasks_and_explicit_keys_do_not_bind(start):
    async def old(e):
        await e.do("a")
        await e.alert("note")
        await sleep(0)
        await wait("go", key="k")

    async def new(e):
        return [await e.do("a"), await e.do("b")]

    assert await (await redeployed(start, Errands(old), Errands(new))).result() == ["A", "B"]


@in_memory
async def test_leaving_out_a_harmless_call_does_not_block_the_next(start):
    def release(words):
        return then_waits(lambda e: in_turn(*[lambda word=word: e.alert(word) for word in words]))

    found = await stopped(await redeployed(start, release(["slow", "begun"]), release(["begun"])))
    assert found.status == "completed"


@in_memory
async def test_marking_a_task_harmless_frees_the_runs_that_recorded_it(start):
    def release(harmless):
        async def body(e):
            if harmless:
                return await e.do("a")
            await note()
            await wait("go", key="k")

        e = Errands(body)

        @e.machine.task(harmless=harmless)
        async def note() -> None: ...

        return e

    assert await (await redeployed(start, release(False), release(True))).result() == "A"


@in_memory
async def test_a_reopened_failure_may_be_replaced(start):
    old, new = Errands(lambda e: e.do("a")), Errands(lambda e: e.other("a"))
    old.broken.add("a")
    first = await start(old.machine)
    await failure(await first.start(old.machine, id="x"))
    await first.aclose()
    run = await (await start(new.machine)).get("x")
    await run.retry()
    assert (await run.result(), new.done) == ("A", ["a"])


@in_memory
async def test_a_corrected_state_may_take_another_path(start):
    e = Errands(lambda e: sleep(0))

    @e.machine.state
    async def route(express: bool) -> None:
        await (e.other("air") if express else e.do("road"))
        await e.do("label")
        if not express:
            raise ValueError("too slow")

    run = await (await start(e.machine)).start(e.machine, False)
    await failure(run)
    await run.retry({Machine.INPUT: True})
    await run.result()
    assert e.done[:3] == ["road", "label", "air"]


@in_memory
async def test_a_run_that_a_mismatch_blocked_can_clean_up_after_a_cancel(start):
    def release(renamed):
        async def body(e):
            try:
                await (e.other if renamed else e.do)("a")
                await wait("go")
            finally:
                await e.afar("undo")

        return Errands(body)

    new = release(True)
    run = await redeployed(start, release(False), new)
    assert (await stopped(run)).status == "blocked"
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert new.done == ["undo"]


@pytest.mark.parametrize(("key", "status", "done"), [(None, "blocked", ["a"]), ("k", "completed", ["a", "b"])])
@in_memory
async def test_branching_on_the_attempt_needs_a_key(start, key, status, done):
    async def body(e):
        await (e.do("a") if current().attempt == 1 else (e.other.options(key=key) if key else e.other)("b"))
        e.trip()

    e = Errands(body, retry=Retry(delay=0))
    found = await stopped(await (await start(e.machine)).start(e.machine))
    assert (found.status, e.done) == (status, done)


@in_memory
async def test_old_code_is_blocked_where_a_patch_left_a_call_out(start):
    def release(has_patch):
        async def body(e):
            if not (has_patch and await patched("no-letter")):
                await e.do("letter")
            await sleep(3600)

        return Errands(body)

    old = release(False)
    found = await stopped(await redeployed(start, release(True), old))
    assert (found.status, old.done) == ("blocked", [])


@in_memory
async def test_a_guard_can_be_removed_under_runs_that_took_its_new_path(start):
    async def guarded(e):
        await (e.other("new") if await patched("p") else e.do("old"))
        await sleep(0)

    async def bare(e):
        await e.other("new")
        await sleep(0)

    new = then_waits(bare)
    assert await (await redeployed(start, then_waits(guarded), new)).result() == "LAST"
    assert new.done == ["last"]


@in_memory
async def test_an_added_branch_never_runs_another_task_in_place_of_a_missing_one(start):
    def release(has_task):
        e = Errands(lambda e: fork(visit, ["first"], limit=1))

        @e.machine.task
        async def visit(word: str) -> None:
            if word == "gate":
                return await wait("go")
            await e.do(word)
            add_branch(visit, "gate")
            add_branch(follow_up, word)

        async def follow_up(word: str) -> None: ...

        if has_task:
            follow_up = e.machine.task(follow_up)
        return e

    new = release(False)
    found = await stopped(await redeployed(start, release(True), new))
    assert (found.status, new.done) == ("blocked", [])
    assert "'follow_up'" in found.reason


@in_memory
async def test_a_key_never_runs_one_task_with_the_arguments_of_another(start):
    old = Errands(lambda e: e.do.options(key="k")("a"))
    new = Errands(lambda e: e.other.options(key="k")("b"))
    old.held.add("a")
    first = await start(old.machine)
    await first.start(old.machine, id="x")
    await old.begun["a"].wait()
    await first.aclose()
    await stopped(await (await start(new.machine)).get("x"))
    assert "a" not in new.done


# Code that is deterministic between its calls.


async def awaited_out_of_order(e):
    first, second = e.do("a"), e.other("b")
    return [await e.do("c"), await second, await sleep(60), await first]


async def beside_a_background_call(e):
    background = asyncio.create_task(e.afar("a"))
    return [await e.in_thread("b"), await sleep(60), await background, await e.do("c")]


async def behind_a_semaphore(e):
    places = asyncio.Semaphore(1)

    async def limited(call):
        async with places:
            return await call

    calls = [asyncio.create_task(limited(call)) for call in (e.do("a"), e.do("b"))]
    return [await e.other("c"), await asyncio.gather(*calls), await sleep(60)]


async def held_back_by_a_helper(e):
    """The first time, the helper's call begins after those that the state makes later."""
    go = asyncio.Event()

    async def helper(call):
        await go.wait()
        return await call

    late = asyncio.create_task(helper(e.do("a")))
    results = [await e.other("b"), await e.other("c")]
    go.set()
    return [*results, await late, await sleep(60)]


async def polling_a_call(e):
    slow, polls = asyncio.create_task(sleep(150)), itertools.count()
    while not slow.done():
        await e.do("abc"[next(polls)])
        await sleep(60)
    return next(polls)


async def saving_as_completed(e):
    async def after(timer, word):
        await timer
        return word

    timers = [after(sleep(seconds), word) for seconds, word in [(30, "a"), (10, "b"), (20, "c")]]
    return [await e.do(await each) for each in asyncio.as_completed([*map(asyncio.create_task, timers)])]


async def falling_back_after_a_timeout(e):
    with contextlib.suppress(TimeoutError):
        async with timeout(60):
            await e.do("a")
            await wait("never")
            await e.do("too late")
    return [await e.do("b"), await sleep(60), await e.other("c")]


async def in_an_anyio_group(e):
    async def run(call):
        await call

    async with anyio.create_task_group() as group:
        for call in (e.do("a"), sleep(60), e.other("b")):
            group.start_soon(run, call)
    return await e.do("c")


async def guarded_by_a_patch(e):
    await e.do("a")
    await sleep(60)
    return [await patched("p") and await e.other("b"), await sleep(60), await e.do("c")]


@pytest.mark.parametrize(
    ("body", "result"),
    [
        (awaited_out_of_order, ["C", "B", None, "A"]),
        (beside_a_background_call, ["B", None, "A", "C"]),
        (behind_a_semaphore, ["C", ["A", "B"], None]),
        (held_back_by_a_helper, ["B", "C", "A", None]),
        (polling_a_call, 3),
        (saving_as_completed, ["B", "C", "A"]),
        (falling_back_after_a_timeout, ["B", None, "C"]),
        (in_an_anyio_group, "C"),
        (guarded_by_a_patch, ["B", None, "C"]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
async def test_deterministic_code_is_never_blocked(body, result):
    assert await Errands(body).survives("abc") == result


@pytest.mark.parametrize("rest", [lambda: sleep(86400), lambda: wait("go")], ids=["sleep", "wait"])
@in_memory
async def test_a_background_call_goes_on_after_a_restart(start, rest):
    async def body(e):
        background = asyncio.create_task(e.do("a"))
        await rest()
        await background

    e = Errands(body)
    e.held.add("a")
    first = await start(e.machine)
    await first.start(e.machine, id="x")
    await e.begun["a"].wait()
    await first.aclose()
    e.held.clear()
    await (await (await start(e.machine, park_after=0)).get("x")).until_waiting()
    assert (e.done, e.effects) == (["a", "a"], ["a"])


@in_memory
async def test_a_timeout_that_fell_between_two_calls_falls_there_again(start):
    clock, hangs = VirtualClock(), [True]

    async def body(e):
        with contextlib.suppress(TimeoutError):
            async with timeout(60):
                await e.do("a")
                if hangs and hangs.pop():
                    await forever()
                await e.do("too late")
        await e.do("instead")
        return await wait("go")

    e = Errands(body)
    run = await (await start(e.machine, clock=clock, park_after=0)).start(e.machine)
    await eventually(lambda: not hangs)
    await clock.advance(61, patience=0.01)
    await run.until_waiting()
    await run.signal("go", 7)
    assert ((await stopped(run)).status, e.done) == ("completed", ["a", "instead"])


async def test_now_is_the_runtimes_time_and_the_same_on_every_rerun(start):
    began, seen = datetime(2030, 1, 1, tzinfo=UTC), []

    async def body(e):
        seen.append(await now())
        await e.do(seen[-1].isoformat())
        await sleep(timedelta(days=1))
        return (await now() - seen[-1]).total_seconds()

    e = Errands(body)
    assert await (await start(e.machine, clock=VirtualClock(began), park_after=0)).run(e.machine) == 86400
    assert seen == [began, began]

"""The ways out of a refusal: `retry(rematch=True)` and `retry(force=True)`."""

import asyncio

import pytest

from asyncflow import Machine, RunFailed, UsageError, child, current, fork, sleep, timeout, wait
from asyncflow.testing import VirtualClock
from tests.runtime.errands import Errands, in_memory, redeployed, stopped
from tests.support import eventually, forever, reaches


def errands(body):
    """A machine whose state is `body(do)`, and the log of what `do` did, with its idempotency keys."""
    m, log = Machine("m"), []

    @m.task
    async def do(what: str) -> str:
        log.append((what, current().idempotency_key))
        if what == "hang":
            await forever()
        return what.upper()

    @m.state
    async def main() -> object:
        return await body(do)

    return m, log


async def deployed(start, old, new, until=None):
    """A run that `old` began and that `new` has been blocked by."""
    m, before = errands(old)
    first = await start(m)
    run = await first.start(m, id="x")
    await (eventually(lambda: until(before)) if until else run.until_waiting())
    await first.aclose()
    m, after = errands(new)
    run = await (await start(m, park_after=0)).get("x")
    await run.signal("nudge")
    assert "rematch=True" in (await reaches(run, "blocked")).reason
    assert after == []
    return run, before, after


async def test_calls_are_matched_in_any_order_and_stay_matched(start):
    async def old(do):
        return [await do("a"), await do("b"), await wait("go")]

    async def new(do):
        results = [await do("b"), await do("new"), await wait("go"), await do("a")]
        await sleep(0.01)
        return [*results, await do("a")]

    run, before, after = await deployed(start, old, new)
    await run.retry(rematch=True)
    await run.until_waiting()
    await run.signal("go", 7)
    assert await run.result() == ["B", "NEW", 7, "A", "A"]
    assert [what for what, _ in after] == ["new", "a"]
    assert len({key for _, key in before + after}) == 4


async def test_an_unmatched_wait_takes_no_signal_and_an_unmatched_call_is_cancelled(start):
    async def old(do):
        return await asyncio.gather(do("hang"), wait("go", "stop"))

    async def new(do):
        return [await do("other"), await wait("go")]

    run, _, after = await deployed(start, old, new, until=bool)
    await run.retry(rematch=True)
    await run.signal("go", 7)
    assert await run.result() == ["OTHER", 7]
    assert [what for what, _ in after] == ["other"]
    assert [event.state async for event in run.history() if event.kind == "stopped"] == ["main/do#0"]


async def test_forks_are_matched_by_their_items(start):
    async def old(do):
        return [await fork(do, ["a", "b"]), await fork(do, ["c"]), await do("d"), await wait("go")]

    async def new(do):
        return [await do("e"), await fork(do, ["c"]), await fork(do, ["b", "a"]), await fork(do, ["f"])]

    run, _, after = await deployed(start, old, new)
    await run.retry(rematch=True)
    assert await run.result() == ["E", ["C"], ["B", "A"], ["F"]]
    assert [what for what, _ in after] == ["e", "f"]


async def test_rematch_is_refused_where_nothing_is_wrong(start):
    m, _ = errands(lambda do: wait("go"))
    run = await (await start(m)).start(m)
    await run.until_waiting()
    with pytest.raises(UsageError, match="none of its states has failed"):
        await run.retry(rematch=True)


@pytest.mark.parametrize("nested", [False, True], ids=["itself", "in a child"])
async def test_force_goes_on_after_clean_up_which_neither_binds_nor_repeats(start, park_after, nested):
    failures = [ConnectionError(), ConnectionError()]

    async def body(do):
        await do("charge")
        try:
            if failures:
                raise failures.pop()
        except ConnectionError:
            await do("note")
            raise
        shipped = await do("ship")
        await sleep(0.01)
        return shipped

    (m, log), parent = errands(body), Machine("parent")

    @parent.state
    async def delegate() -> object:
        return await child(m)

    run = await (await start(m, parent, park_after=park_after)).start(parent if nested else m)
    for _ in range(2):
        with pytest.raises(RunFailed, match="ConnectionError"):
            await run.result()
        if not nested:
            with pytest.raises(UsageError, match="force=True"):
                await run.retry()
        await run.retry(force=True)
    assert await run.result() == "SHIP"
    assert [what for what, _ in log] == ["charge", "note", "ship"]


@in_memory
async def test_a_call_with_other_arguments_is_new_work(start):
    def release(word):
        async def body(e):
            return [await e.do("a"), await e.do(word), await wait("go")]

        return Errands(body)

    old, new = release("b"), release("c")
    run = await redeployed(start, old, new)
    assert (await stopped(run)).status == "blocked"
    await run.retry(rematch=True)
    assert (await run.result(), new.done) == (["A", "C", None], ["c"])
    assert len({key for _, key in old.log + new.log}) == 3


@in_memory
async def test_a_rematch_reaches_branches_and_keeps_their_children(start):
    def release(inserted):
        e, kid = Errands(lambda e: asyncio.gather(fork(step, ["a", "b"]), wait("go"))), Machine("kid")

        @kid.state
        async def approve(word: str) -> str:
            await e.do(word)
            return await wait("answer")

        @e.machine.task
        async def step(word: str) -> str:
            if inserted:
                await e.other(f"check {word}")
            return await child(kid, word, id=word)

        return e, kid

    (old, old_kid), (new, new_kid) = release(False), release(True)
    first = await start(old.machine, old_kid)
    await (await first.start(old.machine, id="x")).until_waiting()
    await first.aclose()
    second = await start(new.machine, new_kid, park_after=0)
    await (run := await second.get("x")).signal("go")
    await reaches(run, "blocked")
    await run.retry(rematch=True)
    for word in "ab":
        await (await second.get(word)).signal("answer", word * 2)
    assert (await run.result(), sorted(new.done)) == ([["aa", "bb"], None], ["check a", "check b"])


async def timers_swapped(e, is_new):
    if is_new:
        await e.do("new")
    else:
        await sleep(0)
    await e.other("a")
    await sleep(3600)


async def timeout_kept(e, is_new):
    if is_new:
        await e.do("new")
    await e.other("a")
    try:
        async with timeout(3600):
            await wait("never")
    except TimeoutError:
        return


@pytest.mark.parametrize("body", [timers_swapped, timeout_kept])
@in_memory
async def test_a_rematched_timer_keeps_its_own_deadline(start, body):
    old, new, clock = Errands(lambda e: body(e, False)), Errands(lambda e: body(e, True)), VirtualClock()
    first = await start(old.machine, clock=clock)
    await first.start(old.machine, id="x")
    await clock.advance(1800)
    await first.aclose()
    run = await (await start(new.machine, clock=clock)).get("x")
    await run.signal("nudge")
    await reaches(run, "blocked")
    await run.retry(rematch=True)
    await clock.advance(1799)
    assert (await run.describe()).status == "waiting"
    await clock.advance(2)
    assert (await run.describe()).status == "completed"


@in_memory
async def test_calls_are_checked_again_after_a_rematch(start):
    def release(*tasks):
        async def body(e):
            for task in tasks:
                await getattr(e, task)(task)
            await wait("end")

        return Errands(body)

    second = release("other", "do")
    first = await start(old := release("do").machine)
    await (await first.start(old, id="x")).until_waiting()
    await first.aclose()
    runtime = await start(second.machine)
    await (run := await runtime.get("x")).signal("nudge")
    await reaches(run, "blocked")
    await run.retry(rematch=True)
    await reaches(run, "waiting")
    await runtime.aclose()
    third = release("other", "do", "in_thread")
    await (run := await (await start(third.machine)).get("x")).signal("end")
    assert ((await stopped(run)).status, second.done, third.done) == ("blocked", ["other"], [])


@in_memory
async def test_a_rematch_frees_a_run_whose_unfinished_task_was_renamed(start):
    def release(name):
        e = Errands(lambda e: step())

        @e.machine.task(name=name)
        async def step() -> str:
            return await wait("go") or name

        return e

    run = await redeployed(start, release("before"), release("after"))
    assert "'before'" in (await stopped(run)).reason
    await run.retry(rematch=True)
    await run.signal("go")
    assert await run.result() == "after"


@in_memory
async def test_a_mismatch_on_another_task_list_is_shown_and_freed_through_its_run(start):
    def release(inserted):
        e = Errands(lambda e: step())

        @e.machine.task(task_list="far")
        async def step() -> str:
            if inserted:
                await e.other("new")
            await e.do("a")
            await sleep(60)
            return "done"

        return e

    old, new, clock = release(False), release(True), VirtualClock()
    first = await start(old.machine, clock=clock)
    await (await first.start(old.machine, id="x")).until_waiting()
    await first.aclose()
    run = await (await start(new.machine, clock=clock)).get("x")
    await clock.advance(61)
    assert "ReplayMismatch" in (await run.describe()).reason
    await run.retry(rematch=True)
    assert (await run.result(), new.done) == ("done", ["new"])


@pytest.mark.parametrize("kind", [list, iter])
@in_memory
async def test_a_rematch_frees_a_half_read_source_that_changed(start, kind):
    def release(words):
        e = Errands(lambda e: fork(step, kind(words), limit=1))

        @e.machine.task
        async def step(word: str) -> str:
            if word == "b":
                await wait("go")
            return await e.do(word)

        return e

    new = release("xbcd")
    run = await redeployed(start, release("abcd"), new)
    assert "rematch=True" in (await stopped(run)).reason
    await run.retry(rematch=True)
    await run.signal("go")
    assert (await stopped(run)).status == "completed"
    assert await run.result() == list("XBCD")

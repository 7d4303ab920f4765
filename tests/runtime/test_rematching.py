"""The ways out of a refusal: `retry(rematch=True)` and `retry(force=True)`."""

import asyncio

import pytest

from asyncflow import Machine, RunFailed, UsageError, child, current, fork, sleep, wait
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

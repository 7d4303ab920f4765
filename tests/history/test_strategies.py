"""Runs are loaded through their task list's strategy, and no strategy changes what they do."""

from collections import Counter

import pytest

from asyncflow import (
    Client,
    Event,
    Machine,
    ReadAllEvents,
    ReadFirstPage,
    Retry,
    RunFailed,
    Runtime,
    TaskList,
    current,
    fork,
    wait,
)
from tests.history.strategies import BAD, GOOD, Spy
from tests.support import eventually, kinds, reaches

go = Event("go", int)

gated = Machine("gated")


@gated.task
async def step(n: int) -> int:
    return n


@gated.state
async def main(steps: int) -> int:
    return sum([await step(n) for n in range(steps)]) + await wait(go)


async def parked(store, steps, id="r"):
    """Leave a run waiting in the store, and give the length of its history."""
    async with Runtime(gated, store=store()) as runtime:
        run = await runtime.start(gated, steps, id=id)
        await run.until_waiting()
        return len(await kinds(run))


async def finish(runtime, id="r"):
    run = await runtime.get(id)
    await run.signal(go, 100)
    return await run.result()


@pytest.mark.parametrize(
    ("strategy", "pages"),
    [
        (ReadAllEvents(3), [[9, 8, 7], [6, 5, 4], [3, 2, 1]]),
        (ReadAllEvents(4), [[9, 8, 7, 6], [5, 4, 3, 2], [1]]),
        (ReadFirstPage(3), [[9, 8, 7]]),
    ],
)
async def test_a_claimed_run_is_read_through_the_strategy(store, start, strategy, pages):
    assert await parked(store, 3) == 9
    runtime = await start(gated, task_lists=[TaskList("default", spy := Spy(strategy), "worker-1")])
    assert await finish(runtime) == 103
    assert spy.readings == [pages]
    assert spy.sources == [("r", "default", "worker-1")]


async def test_each_task_list_reads_with_its_own_strategy(start):
    other = Machine("other", task_list="slow")
    other.state(main.fn, name="main")
    spies = {"default": Spy(ReadAllEvents()), "slow": Spy(ReadFirstPage(1))}
    runtime = await start(gated, other, park_after=0, task_lists=[TaskList(*each) for each in spies.items()])
    for machine in gated, other:
        await (await runtime.start(machine, 0, id=machine.name)).until_waiting()
        assert await finish(runtime, machine.name) == 100
    assert {name: {source[:2] for source in spy.sources} for name, spy in spies.items()} == {
        "default": {("gated", "default")},
        "slow": {("other", "slow")},
    }


@pytest.mark.parametrize("name", GOOD)
@pytest.mark.parametrize("restart", [False, True], ids=["parking", "restarting"])
async def test_joins_retries_and_waits_are_right_under_every_strategy(store, no_faults, name, restart):
    m, ran = Machine("m"), Counter()

    @m.task(retry=Retry(attempts=3, delay=0))
    async def flaky(n: int) -> tuple[int, int]:
        attempt = current().attempt
        value = await wait(go)
        if attempt < 3:
            raise OSError
        ran["flaky", n] += 1
        return attempt, value

    @m.state
    async def quick() -> str:
        ran["quick"] += 1
        return "quick"

    @m.state
    async def slow() -> list[tuple[int, int]]:
        return await fork(flaky, range(3), limit=1)

    @m.state(needs=(quick, slow, Event("early", str)))
    async def join(a: str, b: list[tuple[int, int]], c: str) -> str:
        ran["join"] += 1
        return f"{a} {b} {c}"

    spy = Spy(GOOD[name])

    def runtime():
        return Runtime(m, store=store(), park_after=30 if restart else 0, task_lists=[TaskList(read_strategy=spy)])

    async def advance(runtime, n):
        run = await runtime.start(m, id="r")
        await run.until_waiting()
        assert not ran["join"]
        await (run.signal(go, n) if n else run.signal("early", "early"))
        return await (run.result() if n == 3 else run.until_waiting())

    if restart:
        for n in range(4):
            async with runtime() as each:
                result = await advance(each, n)
    else:
        async with runtime() as each:
            result = [await advance(each, n) for n in range(4)][-1]
    assert result == "quick [(3, 1), (3, 2), (3, 3)] early"
    assert ran == Counter(["quick", "join", ("flaky", 0), ("flaky", 1), ("flaky", 2)])
    assert len(spy.readings) >= 3


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_a_bad_strategy_blocks_its_run_intact_and_the_others_go_on(store, start):
    bad = {strategy.__name__: strategy for strategy in BAD}
    async with Runtime(gated, store=store(), park_after=0) as runtime:
        for id in [*bad, "good"]:
            await (run := await runtime.start(gated, 3, id=id)).until_waiting()
        before = await kinds(run)

    task_list = TaskList(read_strategy=lambda source: bad.get(source.run_id, ReadAllEvents())(source))
    async with Runtime(gated, store=store(), task_lists=[task_list]) as runtime:
        for id, strategy in bad.items():
            await (run := await runtime.get(id)).signal(go, 100)
            reason = (await reaches(run, "blocked")).reason
            assert reason.startswith("StrategyError")
            assert BAD[strategy] in reason
            assert f"task list 'default', reading run {id!r}" in reason
            assert await kinds(run) == before
        assert await finish(runtime, "good") == 103

    runtime = await start(gated)
    assert [await (await runtime.get(id)).result() for id in bad] == [103] * len(bad)


@pytest.mark.parametrize(("what", "reason"), [("token", "not a page token"), ("page", "not from its source")])
async def test_what_came_from_another_run_is_refused(store, start, what, reason):
    kept = []

    async def mixes_up(source):
        kept.append(await source.page(size=2))
        yield kept[0] if what == "page" or len(kept) == 1 else await source.page(token=kept[0].next_token)

    await parked(store, 3, "a")
    await parked(store, 3, "b")
    runtime = await start(gated, task_lists=[TaskList(read_strategy=mixes_up)])
    assert await finish(runtime, "a") == 103
    await (run := await runtime.get("b")).signal(go, 100)
    assert reason in (await reaches(run, "blocked")).reason


async def test_a_strategy_is_closed_and_a_fault_in_its_clean_up_is_its_own(store, start):
    async def untidy(source):
        try:
            yield await source.page()
        finally:
            raise OSError("while closing")

    await parked(store, 1)
    await (run := await (await start(gated, task_lists=[TaskList(read_strategy=untidy)])).get("r")).signal(go, 1)
    assert "strategy untidy" in (await reaches(run, "blocked")).reason


async def test_a_stuck_strategy_holds_up_neither_other_runs_nor_shutdown(store, start):
    stuck = []

    async def hangs(source):
        stuck.append(source.run_id)
        await eventually(lambda: False)
        yield

    await parked(store, 1)
    async with Client(store()) as client:
        await (await client.get("r")).signal(go, 100)
    async with Runtime(gated, store=store(), grace=0, task_lists=[TaskList(read_strategy=hangs)]) as runtime:
        await eventually(lambda: stuck)
        await runtime.start(gated, 2, id="other")
        assert await finish(runtime, "other") == 101
    assert await (await (await start(gated)).get("r")).result() == 100


async def test_a_bad_strategy_is_an_error_in_the_state_that_asked(start):
    m = Machine("m")

    @m.state
    async def asks() -> None:
        await current().history.all_events()

    with pytest.raises(RunFailed, match=r"StrategyError.*oops"):
        await (await start(m, task_lists=[TaskList(read_strategy=next(iter(BAD)))])).run(m)


@pytest.mark.parametrize("strategy", [ReadAllEvents, ReadFirstPage])
@pytest.mark.parametrize("size", [0, -1, 1.5, "10", True, None])
def test_a_page_size_is_a_whole_number_from_one(strategy, size):
    with pytest.raises(ValueError, match="page size must be"):
        strategy(size)


def test_a_task_list_checks_its_parts():
    assert TaskList().identity
    with pytest.raises(TypeError, match=r"an instance such as ReadAllEvents\(\)"):
        TaskList(read_strategy=ReadAllEvents)
    with pytest.raises(ValueError, match="task list's name"):
        TaskList("")
    with pytest.raises(TypeError, match="identity"):
        TaskList(identity=7)

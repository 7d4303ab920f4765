"""`current().history`: every answer is right, or is `IncompleteHistory`."""

import asyncio
import contextlib
import dataclasses

import pytest

from asyncflow import (
    EagerReactor,
    IncompleteHistory,
    Machine,
    ReactorPool,
    ReadAllEvents,
    Retry,
    RunFailed,
    TaskFailed,
    TaskList,
    add_branch,
    add_state,
    again,
    current,
    fork,
    sleep,
    wait,
)
from tests.history.strategies import GOOD, Spy, answer
from tests.support import forever, kinds


@dataclasses.dataclass
class Order:
    bags: int


def busy():
    """A machine that uses tasks in every way, and what the queries should say once only `holder` is left."""
    m, began = Machine("m"), asyncio.Event()

    def task(name, fn=None, **options):
        async def plain(n: int) -> int:
            return n

        return m.task(fn or plain, name=name, **options)

    async def fails_twice(n: int) -> int:
        return n // (current().attempt == 3)

    async def loops(n: int) -> int:
        return again(n - 1) if n else 0

    async def grows(n: int) -> int:
        add_branch(extra, 1)
        return n

    async def fails(n: int) -> int:
        raise OSError

    async def hangs(n: int) -> int:
        began.set()
        return await forever()

    async def waits(n: int) -> int:
        return await wait("never")

    call, keyed, branch, keyed_branch, added = map(task, ["call", "keyed", "branch", "keyed_branch", "added"])
    task("unused")
    flaky = task("flaky", fails_twice, retry=Retry(3, delay=0))
    looper, extra, grower = task("looper", loops), task("extra", loops), task("grower", grows)
    failing, hanging, waiting = task("failing", fails), task("hanging", hangs), task("waiting", waits)
    resting = task("resting", fails, retry=Retry(2, delay=3600))

    @m.state
    async def first() -> None:
        await call(1), await call(2), await keyed.options(key="k")(1), await flaky(1)
        await looper.options(key="order#7")(1)
        await fork(branch, range(3)), await fork(keyed_branch, range(2), key="f"), await fork(grower, [1])
        with contextlib.suppress(TaskFailed):
            await failing.options(key="order#8")(1)
        abandoned = asyncio.create_task(hanging.options(key="h")(1))
        await began.wait()
        abandoned.cancel()
        await asyncio.wait([abandoned])
        add_state("late", added, 1)

    @m.state
    async def holder() -> None:
        await asyncio.gather(fork(waiting, range(2)), resting(1))

    # For each name: the kinds of its events, whether it is active, and its attempts.
    return m, {
        "first": (["done"], False, 1),
        "holder": ([], True, 1),
        call: (["called", "done"] * 2, False, 2),
        "first/call#1": (["called", "done"], False, 1),
        keyed: (["called", "done"], False, 1),
        flaky: (["called", "retrying", "retrying", "done"], False, 3),
        looper: (["called", "looped", "done"], False, 2),
        branch: (["done"] * 3, False, 3),
        "first/fork:branch#0/2": (["done"], False, 1),
        keyed_branch: (["done"] * 2, False, 2),
        grower: (["done"], False, 1),
        extra: (["looped", "done"], False, 2),
        failing: (["called", "failed"], False, 1),
        hanging: (["called", "abandoned", "interrupted", "stopped"], False, 1),
        added: (["done"], False, 1),
        "late": (["done"], False, 1),
        waiting: ([], True, 2),
        resting: (["called", "retrying"], True, 1),
        "unused": ([], False, 0),
        "order": ([], False, 0),
    }


async def ask(state):
    history = current().history
    events, last = await answer(history.all_events(state)), await answer(history.last_event(state))
    return (
        events if events is IncompleteHistory else [event.kind for event in events],
        await answer(history.is_active(state)),
        await answer(history.attempts(state)),
        getattr(last, "kind", last),
    )


async def test_every_query_is_right_or_incomplete_however_far_the_strategy_reads(start, park_after):
    (m, facts), answers, reach = busy(), {}, 1000
    right = {name: (*fact, fact[0][-1] if fact[0] else None) for name, fact in facts.items()}

    async def shortened(source):
        yield await source.page(size=reach)

    @m.state(needs=("ask",))
    async def asker(_: None) -> None:
        nonlocal reach
        for reach in [1000, *range(1, 60, 3)]:
            answers[reach] = {name: await ask(name) for name in facts}

    run = await (await start(m, park_after=park_after, task_lists=[TaskList(read_strategy=shortened)])).start(m)
    await run.until_waiting()
    await run.signal("ask")
    await run.until_waiting()
    assert ("done", "asker") in await kinds(run)
    assert answers[1000] == right
    assert answers[1]["first"] == (IncompleteHistory,) * 4
    for each in answers.values():
        for name, given in each.items():
            assert all(a in (b, IncompleteHistory) for a, b in zip(given, right[name], strict=True)), name
    assert any(each["late"] == (IncompleteHistory, False, IncompleteHistory, "done") for each in answers.values())


@pytest.mark.parametrize("name", GOOD)
async def test_the_input_is_known_and_typed_under_every_strategy(start, name):
    m = Machine("m")

    @m.state
    async def first(order: Order) -> None:
        await sleep(0.001)

    @m.state(needs=(first,))
    async def second(_: None) -> bool:
        return await current().history.input() == Order(3)

    assert await (await start(m, park_after=0, task_lists=[TaskList(read_strategy=GOOD[name])])).run(m, Order(3))


async def test_a_state_sees_its_own_attempts_and_its_latest_call(start):
    m, seen = Machine("m"), []

    @m.task
    async def double(n: int) -> int:
        return 2 * n

    @m.state(retry=Retry(3, delay=0))
    async def main() -> int:
        history = current().history
        last = await history.last_event(main)
        seen.append((await history.attempts(main), await history.is_active(main), last and last.kind))
        await double(21 // (current().attempt == 3))
        return (await history.last_event(double)).value

    assert await (await start(m)).run(m) == 42
    assert seen == [(1, True, None), (2, True, "retrying"), (3, True, "retrying")]


async def test_a_query_reads_only_the_pages_that_it_needs(start):
    m, spy = Machine("m"), Spy(ReadAllEvents(5))

    @m.task
    async def step(n: int) -> int:
        return n

    @m.state
    async def main() -> list[int]:
        for n in range(9):
            await step(n)
        history = current().history
        assert (await history.last_event(step)).value == 8
        return [event.seq for event in await history.all_events()]

    assert await (await start(m, task_lists=[TaskList(read_strategy=spy)])).run(m) == list(range(1, 21))
    assert [len(pages) for pages in spy.readings] == [1, 4]


async def test_an_incomplete_history_says_how_far_the_strategy_read(start):
    m = Machine("m")

    @m.state
    async def main() -> None:
        await current().history.attempts(main)

    with pytest.raises(RunFailed, match=r"attempts\('main'\) needs older events.* stopped at event 2"):
        await (await start(m, task_lists=[TaskList(read_strategy=GOOD["first"])])).run(m)


async def test_queries_in_the_wrong_place_or_of_the_wrong_thing_say_so(start):
    m = Machine("m")

    @m.task(pool="thread")
    async def afar() -> None:
        await current().history.all_events()

    @m.state
    async def main(off_loop: bool) -> None:
        await (afar() if off_loop else current().history.last_event(7))

    async with ReactorPool.bounded([EagerReactor(1, on="thread")]) as pool:
        runtime = await start(m, pools={"thread": pool})
        with pytest.raises(RunFailed, match=r"UsageError.*off the runtime's loop"):
            await runtime.run(m, True)
        with pytest.raises(RunFailed, match="takes a task, a state or a name, not 7"):
            await runtime.run(m, False)

"""Mailboxes that have many more messages than one run takes."""

import asyncio
import contextlib

import pytest

from asyncflow import Client, Event, Machine, Request, RunFailed, RunFinished, Runtime, WaitTimeout, wait
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Append
from tests.support import eventually, reaches
from tests.support.tapped import Tapped

a, b, double = Event("a", int), Event("b", int), Request("double", int, int)


async def fill(store, m, messages):
    async with Client(store()) as client:
        for event, number in messages:
            await client.signal(m, "box", event, number, key=f"{event.name}{number}")


def taker(body):
    """A machine each of whose runs does that, and the list of what they have returned."""
    m, taken = Machine("m"), []

    @m.task
    async def note(got: list[int]) -> None:
        taken.extend(got)

    @m.state
    async def take() -> None:
        await note(await body())

    return m, taken


async def one():
    return [await wait(a, b)]


async def one_of_each():
    return [await wait(b), await wait(a)]


async def five_at_once():
    return await asyncio.gather(*[wait(a, b, timeout=0, key=str(n)) for n in range(5)])


def mixed(count):
    return [(a if n % 7 < 3 else b, n) for n in range(count)], list(range(count))


def all_of_one_first(count):
    messages = [(a if n < count // 2 else b, n) for n in range(count)]
    return messages, [n + offset for n in range(count // 2) for offset in (count // 2, 0)]


@pytest.mark.parametrize(("body", "make"), [(one, mixed), (five_at_once, mixed), (one_of_each, all_of_one_first)])
async def test_a_backlog_is_taken_in_order_for_work_in_proportion_to_its_length(start, store, body, make):
    (m, taken), (messages, expected), written = taker(body), make(40), []

    async def count(operations, commit):
        for op in operations:
            if isinstance(op, Append):
                written.append(op.next_seq - op.seq + len(op.entries) + len(getattr(op.successor, "messages", ())))
        return await commit()

    await fill(store, m, messages)
    await start(m, store=Tapped(store(), commit=count))
    await eventually(lambda: len(taken) == 40)
    assert taken == expected
    assert sum(written) < 25 * 40


async def test_a_backlog_that_takes_many_polls_to_fetch_is_not_moved_from_run_to_run():
    (m, taken), (messages, expected), memory = taker(one), mixed(40), Memory(mail_limit=3)
    await fill(lambda: MemoryStore(memory), m, messages)
    async with Runtime(m, store=MemoryStore(memory)):
        await eventually(lambda: len(taken) == 40)
    assert taken == expected
    assert sum(len(run.keys) for run in memory.runs.values()) < 50


async def test_new_messages_keys_and_retention_leave_a_backlog_whole(start, store, park_after):
    async def body():
        number = await wait(a)
        await wait("go")
        return [number]

    m, taken = taker(body)
    await fill(store, m, [(a, n) for n in range(12)])
    runtime = await start(m, park_after=park_after)
    for n in range(15):
        run = await runtime.get("box")
        if n < 3:
            await runtime.signal(m, "box", a, 12 + n)
            await runtime.signal(m, "box", a, -1, key="a11")
            await run.until_waiting()
            assert (await run.describe()).signals == ("a",) * 12
        await run.signal("go")
        await run.result()
        while await (await runtime.connection()).store.purge(float("inf"), 100):
            pass
    assert taken == list(range(15))
    assert [info async for info in runtime.runs()] == []


async def test_a_signal_that_came_after_a_deadline_does_not_beat_it_while_a_backlog_is_drawn(start, store):
    reading, may_read = asyncio.Event(), asyncio.Event()

    async def late():
        with contextlib.suppress(WaitTimeout):
            return await wait(b, timeout=0.01, key="late")
        return -1

    async def body():
        first = await wait(a)
        return [first, *await asyncio.gather(late(), wait(a, timeout=0.01, key="second"))]

    async def hold(space, read):
        reads.append(space)
        if len(reads) == 2:
            reading.set()
            await may_read.wait()
        return await read()

    (m, taken), reads = taker(body), []
    await fill(store, m, [(a, n) for n in range(12)])
    await start(m, store=Tapped(store(), entries=hold))
    await reading.wait()
    await asyncio.sleep(0.02)  # both deadlines pass
    async with Client(store()) as client:
        await (await client.get("box")).signal(b, 99)
    may_read.set()
    await eventually(lambda: len(taken) >= 6)
    assert taken[:6] == [0, -1, 1, 2, -1, 3]


async def test_a_state_that_needs_an_event_gets_the_oldest_of_the_backlog(start, store, m):
    taken = []

    @m.state(needs=a)
    async def take(number: int) -> None:
        taken.append(number)
        if number < 3:
            await runtime.signal(m, "box", a, 12 + number)

    await fill(store, m, [(a, n) for n in range(12)])
    runtime = await start(m)
    await eventually(lambda: len(taken) == 15)
    assert taken == list(range(15))


async def test_a_backlog_that_a_run_has_no_use_for_is_rejected_whole(start, store):
    async def body():
        return [-1] if taken else [await wait(a)]

    async def add_one(operations, commit):
        accepted = await commit()
        if not added and any(getattr(op, "successor", None) for op in operations):
            added.append(await fill(store, m, [(b, 20)]))
        return accepted

    (m, taken), added = taker(body), []
    await fill(store, m, [*[(b, n) for n in range(20)], (a, 0)])
    runtime = await start(m, store=Tapped(store(), commit=add_one))
    await eventually(lambda: len(taken) == 2)
    run = await runtime.get("box")
    await run.result()
    assert (taken, len([info async for info in runtime.runs()])) == ([0, -1], 2)
    assert [event.kind async for event in run.history()].count("rejected") == 21


@pytest.mark.parametrize("force", [False, True])
async def test_askers_in_a_backlog_hear_of_a_reply_a_failure_and_a_cancel(start, store, m, force):
    @m.state
    async def serve() -> None:
        asked = await wait(double)
        await asked.reply(12 // (3 - asked.value))

    async with Client(store()) as client:

        def ask(n, **options):
            return client.ask(m, "box", double, n, key=str(n), **options)

        for n in range(14):
            with pytest.raises(TimeoutError):
                await ask(n, timeout=0)
        asks = asyncio.gather(*map(ask, range(14)), return_exceptions=True)
        await start(m)
        answers = await asks
        assert (answers[:3], {type(each) for each in answers[3:]}) == ([4, 6, 12], {RunFailed})
        run = await client.get("box")
        await run.cancel(force=force)
        await reaches(run, "cancelled")
        await client.signal(m, "box", a, 0)
        with pytest.raises(RunFinished):
            await ask(13)
        assert await client.ask(m, "box", double, 1) == 6

"""Signals, timers and parking. Each test runs with runs kept in memory and with runs parked at once."""

import asyncio
import collections
import functools
from datetime import datetime, timedelta

import pytest

from asyncflow import (
    Client,
    EncodingError,
    Event,
    Machine,
    Retry,
    RunFailed,
    RunFinished,
    Runtime,
    WaitTimeout,
    current,
    fork,
    sleep,
    timeout,
    wait,
)
from asyncflow.core import records as r
from asyncflow.stores.protocol import Mail
from asyncflow.testing import VirtualClock
from tests.runtime.errands import in_memory
from tests.support import eventually, forever, kinds

number = Event("number", int)
DAY = timedelta(days=1)


@pytest.fixture
def start(start, park_after):
    return functools.partial(start, park_after=park_after)


def waiting(body):
    m = Machine("m")
    m.state(body, name="main")
    return m


async def test_no_signal_sent_straight_after_a_start_is_lost(start):
    async def main() -> int:
        return await wait(number)

    runtime = await start(m := waiting(main))

    async def one(n):
        run = await runtime.start(m)
        await run.signal(number, n)
        return await run.result()

    assert await asyncio.gather(*map(one, range(1000))) == list(range(1000))


async def test_signals_keep_their_order_keys_and_delays(start):
    async def main() -> list[int | str]:
        await sleep(DAY)
        return [await wait(number, Event("word", str)) for _ in range(4)]

    run = await (await start(m := waiting(main), clock=VirtualClock())).start(m)
    await run.signal(number, 9, delay=2 * DAY)
    for _ in range(2):
        await run.signal(number, 1, key="once")
    await run.signal("word", "two")
    await run.signal(number, 3)
    await run.until_waiting()
    assert sorted((await run.describe()).signals) == ["number", "number", "number", "word"]
    assert await run.result() == [1, "two", 3, 9]
    await run.signal(number, 1, key="once")
    with pytest.raises(RunFinished):
        await run.signal(number, 1, key="new")


async def test_a_fresh_wait_passes_over_earlier_signals(start):
    async def main() -> list[int]:
        await wait("go")
        return [await wait(number, fresh=True), await wait(number)]

    run = await (await start(m := waiting(main))).start(m)
    await run.signal(number, 1)
    await run.signal("go")
    await run.until_waiting()
    await run.signal(number, 2)
    assert await run.result() == [2, 1]


async def test_the_longer_waiter_gets_an_event_and_needs_sees_the_first(start):
    m = Machine("m")

    @m.state(needs=("go",))
    async def later(_: None) -> int:
        return await wait(number)

    @m.state
    async def earlier() -> int:
        return await wait(number)

    @m.state(needs=(number,))
    async def needy(n: int) -> int:
        return n

    run = await (await start(m)).start(m)
    for event, value in ("go", None), (number, 1), (number, 2):
        await run.until_waiting()
        await run.signal(event, value)
    assert await run.result() == {"earlier": 1, "later": 2, "needy": 1}


@pytest.mark.parametrize("style", ["wait", "timeout"])
@pytest.mark.parametrize(("delay", "expected"), [(DAY, 5), (4 * DAY, None)])
async def test_a_signal_stored_before_a_deadline_beats_it_however_late_both_are_folded(
    start, store, style, delay, expected
):
    async def main() -> int | None:
        try:
            if style == "wait":
                return await wait(number, timeout=3 * DAY)
            async with timeout(3 * DAY):
                return await wait(number)
        except TimeoutError as error:
            assert isinstance(error, WaitTimeout) == (style == "wait")
            return None

    first = await start(m := waiting(main), clock=(clock := VirtualClock()))
    await (await first.start(m, id="x")).until_waiting()
    await first.aclose()
    await clock.advance(delay)
    async with Client(store(), clock=clock) as client:
        await (await client.get("x")).signal(number, 5)
    await clock.advance(10 * DAY)
    assert await (await start(m, clock=clock)).run(m, id="x") == expected


async def test_a_wait_that_loses_a_race_consumes_nothing(start):
    async def main() -> list[int]:
        await wait("go")
        waits = [asyncio.create_task(wait("word")), asyncio.create_task(wait(number))]
        [winner], [loser] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await sleep(0.01)
        return [winner.result(), await wait(number)]

    run = await (await start(m := waiting(main))).start(m)
    for event, value in ("word", 1), (number, 2), ("go", None):
        await run.signal(event, value)
    assert await run.result() == [1, 2]


async def test_a_misfit_is_refused_at_the_sender_or_rejected_and_the_wait_goes_on(start, store):
    m = Machine("m")

    @m.state(needs=(Event("size", int),))
    async def main(size: int) -> int:
        return size + await wait(number)

    run = await (await start(m)).start(m, id="x")
    for event in number, "size":
        with pytest.raises(EncodingError, match="expected int"):
            await run.signal(event, "five")
    async with Client(store()) as client:
        blind = await client.get("x")
        for event, value in ("size", "big"), ("size", 10), ("number", "five"):
            await blind.signal(event, value)
            await blind.until_waiting()
        assert "rejected" in (await blind.describe()).reason
        await blind.signal("number", 5)
        assert await blind.result() == 15
    assert [kind for kind, _ in await kinds(run)].count("rejected") == 2


async def test_bad_times_are_refused_and_change_nothing(start):
    async def main() -> None:
        await wait("go")
        await sleep(-1)

    runtime = await start(m := waiting(main))
    run = await runtime.start(m)
    for delay, message in (-1, "negative"), (datetime(2030, 1, 1), "time zone"):
        with pytest.raises(ValueError, match=message):
            await run.signal("go", delay=delay)
        with pytest.raises(ValueError, match=message):
            await runtime.start(m, delay=delay)
    await run.until_waiting()
    assert (await run.describe()).signals == ()
    await run.signal("go")
    with pytest.raises(RunFailed, match="negative"):
        await run.result()


async def test_sleeps_backoffs_and_delayed_starts_keep_their_times(start):
    m, clock, times = Machine("m"), VirtualClock(), []
    began = clock.now()

    @m.task(retry=Retry(attempts=3, delay=3600, max_delay=DAY, jitter=0))
    async def flaky() -> None:
        times.append(clock.now() - began)
        assert current().attempt == 3

    @m.state
    async def main() -> None:
        await sleep(30 * DAY)
        await flaky()
        await sleep(began + 40 * DAY)

    run = await (await start(m, clock=clock)).start(m, delay=DAY)
    await run.signal("early")
    await run.until_waiting()
    assert "starts at" in (await run.describe()).reason
    await run.result()
    assert times == [31 * DAY + timedelta(hours=hours) for hours in (0, 1, 3)]
    assert clock.now() - began == 40 * DAY


async def test_a_durable_timeout_cancels_its_body_and_starts_afresh_on_a_retry(start):
    m, log, clock = Machine("m"), [], VirtualClock()

    @m.task
    async def slow() -> str:
        log.append("began")
        try:
            await (forever() if len(log) == 1 else sleep(DAY / 2))
        except asyncio.CancelledError:
            log.append("cancelled") if current().cancelled else log.pop()
            raise
        return "done"

    @m.state(retry=Retry(attempts=2, delay=0))
    async def main() -> str:
        async with timeout(0.05 if current().attempt == 1 else DAY):
            return await slow()

    assert await (await start(m, clock=clock)).run(m) == "done"
    assert log == ["began", "cancelled", "began"]


@pytest.mark.parametrize("style", ["gather", "group", "as_completed", "fork", "stream"])
async def test_every_way_of_waiting_for_several_comes_to_rest(start, style):
    m = Machine("m")

    @m.task
    async def nap(days: int) -> int:
        await sleep(days * DAY)
        return days

    @m.state
    async def main() -> list[int]:
        if style == "gather":
            return await asyncio.gather(nap(1), nap(2))
        if style == "as_completed":
            return [await each for each in asyncio.as_completed([nap(2), nap(1)])]
        if style == "fork":
            return await fork(nap, [1, 2], limit=1)
        if style == "stream":
            return [each async for each in fork(nap, [2, 1])]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(nap(1)), group.create_task(nap(2))]
        return [task.result() for task in tasks]

    run = await (await start(m, clock=VirtualClock())).start(m)
    await run.until_waiting()
    assert "a timer due at" in (await run.describe()).reason
    assert await run.result() == [1, 2]


async def test_a_state_that_works_beside_a_wait_is_not_parked(start):
    entries = []

    async def main() -> str:
        entries.append(True)
        listening = asyncio.create_task(wait(number))
        await asyncio.sleep(0.25)
        listening.cancel()
        return "worked"

    assert await (await start(m := waiting(main))).run(m) == "worked"
    assert len(entries) == 1


async def test_parking_is_not_a_cancel_and_records_nothing(start):
    m, log = Machine("m"), []

    @m.task
    async def refund() -> None:
        log.append("refunded")

    @m.state
    async def main() -> int:
        try:
            return await wait(number)
        except asyncio.CancelledError:
            log.append(f"cancelled={current().cancelled}")
            await refund()
            return -1

    run = await (await start(m, park_after=0.01)).start(m)
    await eventually(lambda: log)
    description = await run.describe()
    assert (description.status, description.reason) == ("waiting", "main/wait:number#0 waits for the event 'number'")
    await run.signal(number, 1)
    assert await run.result() == 1
    assert log == ["cancelled=False"]


@in_memory
async def test_a_signal_that_a_full_poll_left_out_is_not_folded_again_by_the_next(start, m):
    @m.state
    async def main() -> None:
        await wait("never")

    runtime = await start(m, park_after=999)
    await (run := await runtime.start(m, id="x")).until_waiting()
    first, second = (Mail(n, "x", 0.0, r.encode(r.Signalled("go", b"%d" % n)), None) for n in (101, 102))
    for poll in ([first, second], [first], [second]):
        runtime._worker.table.runs["x"].receive(poll, 0.0)
    assert [event.value["value"] async for event in run.history() if event.kind == "signalled"] == [101, 102]


async def test_a_run_that_is_dear_to_rerun_is_not_parked_at_every_sleep():
    m, passes = Machine("m"), collections.Counter()

    def items():
        for n in range(1000):
            passes["items"] += 1
            yield n

    @m.task
    async def nap(n: int) -> None:
        await sleep(3600)

    @m.state
    async def poll() -> None:
        for _ in range(500):
            passes["rounds"] += 1
            await sleep(3600)

    @m.state(needs=poll)
    async def drip(_: None) -> None:
        await fork(nap, items(), limit=10)

    async with Runtime(m, store="memory://", clock=VirtualClock()) as runtime:
        await runtime.run(m)
    assert 500 < passes["rounds"] < 6000 and 1000 < passes["items"] < 2000


async def test_a_run_that_is_dear_to_rerun_parks_in_the_end(start):
    m, left = Machine("m"), asyncio.Event()

    @m.state
    async def main() -> None:
        for _ in range(250):
            await sleep(0)
        try:
            await wait("never")
        finally:
            left.set()

    await (await start(m, park_after=0.05)).start(m)
    await left.wait()

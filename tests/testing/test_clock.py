import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from asyncflow import Machine, Retry, RunFailed, WaitTimeout, again, child, current, sleep, timeout, wait
from asyncflow.testing import VirtualClock
from tests.support import forever

pytestmark = pytest.mark.usefixtures("no_leftovers")

START = datetime(2030, 1, 1, tzinfo=UTC)
HOUR, DAY = 3600, 86400


@pytest.fixture
def clock():
    return VirtualClock(START)


def elapsed(clock):
    return (clock.now() - START).total_seconds()


def sleeper(clock, name="sleeper", woken=None):
    machine = Machine(name)

    @machine.task
    async def note() -> float:
        if woken is not None:
            woken.append((current().run_id, elapsed(clock)))
        return elapsed(clock)

    @machine.state
    async def naps(lengths: list[float]) -> list[float]:
        times = []
        for length in lengths:
            await sleep(length)
            times.append(await note())
        return times

    return machine


async def test_a_result_skips_a_month(start, clock, park_after):
    runtime = await start(machine := sleeper(clock), clock=clock, park_after=park_after)
    assert await runtime.run(machine, [30 * DAY, 1]) == [30 * DAY, 30 * DAY + 1]
    assert elapsed(clock) == 30 * DAY + 1


async def test_a_result_skips_backoffs_and_a_delayed_start(start, clock):
    machine, tries = Machine("flaky"), []

    @machine.state(retry=Retry(attempts=4, delay=HOUR, max_delay=DAY, jitter=0))
    async def flaky() -> None:
        tries.append(elapsed(clock) / HOUR)
        if len(tries) < 4:
            raise OSError

    runtime = await start(machine, clock=clock)
    await (await runtime.start(machine, delay=DAY)).result()
    assert tries == [24, 25, 27, 31]


async def test_time_stands_still_outside_result(start, clock):
    runtime = await start(machine := sleeper(clock), clock=clock)
    run = await runtime.start(machine, [DAY])
    await run.until_waiting()
    assert await runtime.run(machine, [HOUR]) == [HOUR]
    for _ in range(10):
        await clock.advance(0)
    assert (elapsed(clock), (await run.describe()).status) == (HOUR, "waiting")


async def test_a_cancelled_waiter_stops_the_skipping(start, clock):
    machine = Machine("gated")

    @machine.state
    async def gated() -> None:
        await wait("go")
        await sleep(DAY)

    run = await (await start(machine, clock=clock)).start(machine)
    waiter = asyncio.create_task(run.result())
    await run.until_waiting()
    waiter.cancel()
    await asyncio.wait([waiter])
    await run.signal("go")
    await clock.advance(0)
    assert (elapsed(clock), (await run.describe()).status) == (0, "waiting")


async def test_advance_fires_timers_in_order_with_those_set_on_the_way(start, clock, park_after):
    machine = sleeper(clock, woken=(woken := []))
    runtime = await start(machine, clock=clock, park_after=park_after)
    await runtime.start(machine, [10, 20, 70, 1], id="a")
    await runtime.start(machine, [20, 20], id="b")
    await clock.advance(timedelta(seconds=100))
    assert woken == [("a", 10), ("b", 20), ("a", 30), ("b", 40), ("a", 100)]
    assert elapsed(clock) == 100


async def test_a_deadline_and_a_delayed_signal_come_in_the_order_of_their_times(start, clock):
    machine = Machine("asking")

    @machine.state
    async def ask() -> str:
        try:
            return await wait("answer", timeout=DAY)
        except WaitTimeout:
            return "silence"

    runtime = await start(machine, clock=clock)
    early, late = await runtime.start(machine), await runtime.start(machine)
    await early.signal("answer", "yes", delay=DAY - 1)
    await late.signal("answer", "yes", delay=DAY + 1)
    await clock.advance(2 * DAY)
    assert [await early.result(), await late.result()] == ["yes", "silence"]


@pytest.mark.parametrize("advancing", [False, True], ids=["result", "advance"])
async def test_real_io_trips_no_timeout(start, clock, advancing):
    machine = Machine("io")

    @machine.task(timeout=60)
    async def download() -> str:
        await asyncio.sleep(0.25)  # stands for a socket, and outlasts two of the clock's looks
        return "data"

    @machine.state
    async def guarded() -> str:
        await sleep(HOUR)
        async with timeout(60):
            return await download()

    run = await (await start(machine, clock=clock)).start(machine)
    if advancing:
        await clock.advance(DAY)
    assert await run.result() == "data"


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_io_before_a_timeout_does_not_count_against_it(asyncflow_runtime):
    machine = Machine("io")

    @machine.state
    async def guarded() -> str:
        await asyncio.sleep(1.0)
        async with timeout(0.9):
            await asyncio.sleep(0.25)
        return "data"

    assert await (await asyncflow_runtime(machine)).run(machine) == "data"


def hanging(limit, **options):
    machine = Machine("hanging")

    @machine.task(**options)
    async def hang() -> None:
        await forever()

    @machine.state
    async def guarded() -> str:
        try:
            async with timeout(limit):
                await hang()
        except TimeoutError:
            await sleep(DAY)
        return "gave up"

    return machine


async def test_a_task_that_hangs_meets_a_durable_timeout_in_real_time(start, clock):
    runtime = await start(machine := hanging(0.05), clock=clock)
    assert await runtime.run(machine) == "gave up"


async def test_a_task_that_hangs_meets_its_own_timeout_in_real_time(start, clock):
    runtime = await start(machine := hanging(DAY, timeout=0.01), clock=clock)
    with pytest.raises(RunFailed, match="TimeoutError"):
        await runtime.run(machine)
    assert elapsed(clock) == 0


async def test_advance_moves_past_a_task_that_hangs(start, clock):
    run = await (await start(machine := hanging(HOUR), clock=clock)).start(machine)
    while clock.next_timer() is None:
        await clock.settle(0.01)
    await clock.advance(HOUR, patience=0)
    assert await run.result() == "gave up"
    assert elapsed(clock) == HOUR + DAY


@pytest.mark.parametrize("apart", [False, True], ids=["one runtime", "two runtimes"])
async def test_child_runs_take_no_time_but_their_own(start, clock, apart):
    parent, kid = Machine("parent"), sleeper(clock)

    @parent.state
    async def raise_them() -> list[float]:
        async with timeout(DAY):
            for _ in range(4):  # work goes to and fro with no timer but the deadline
                await child(kid, [])
            return [*await child(kid, [HOUR]), *await child(kid, [HOUR])]

    if apart:
        await start(kid, clock=clock)
    runtime = await start(*([parent] if apart else [parent, kid]), clock=clock)
    assert await runtime.run(parent) == [HOUR, 2 * HOUR]


async def test_advance_interleaves_the_timers_of_two_runtimes(start, clock):
    woken = []
    for name, lengths in {"a": [1, 2], "b": [2, 2]}.items():
        machine = sleeper(clock, name, woken)
        await (await start(machine, clock=clock)).start(machine, lengths, id=name)
    await clock.advance(10)
    assert woken == [("a", 1), ("b", 2), ("a", 3), ("b", 4)]


async def test_a_timer_outlives_its_runtime(start, clock):
    first = await start(machine := sleeper(clock), clock=clock)
    await (await first.start(machine, [DAY], id="r")).until_waiting()
    await first.aclose()
    await clock.advance(HOUR)
    assert await (await (await start(machine, clock=clock)).get("r")).result() == [DAY]


async def test_advance_stops_an_endless_loop_at_its_target(start, clock):
    machine, rounds = Machine("hourly"), []

    @machine.state
    async def tick() -> None:
        rounds.append(elapsed(clock) / HOUR)
        return again(after=HOUR)

    await (await start(machine, clock=clock)).start(machine)
    await clock.advance(5.5 * HOUR)
    assert rounds == [0, 1, 2, 3, 4, 5]


async def test_bad_times_are_refused(clock):
    with pytest.raises(ValueError, match="must not be negative"):
        await clock.advance(-1)
    with pytest.raises(TypeError, match="seconds or a timedelta"):
        await clock.advance("1h")
    with pytest.raises(ValueError, match="no time zone"):
        VirtualClock(datetime(2030, 1, 1))
    with pytest.raises(TypeError, match="must be a datetime"):
        VirtualClock(5)
    assert clock.now() == START

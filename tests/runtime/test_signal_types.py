"""Signals that a worker cannot read, and signals that are named like a state."""

from dataclasses import dataclass

import pytest

from asyncflow import Client, Event, Machine, WaitTimeout, add_state, wait
from asyncflow.testing import VirtualClock
from tests.runtime.errands import failure, in_memory, stopped
from tests.support import reaches


@dataclass
class Old:
    by: str


@dataclass
class New:
    by: str
    note: str = ""


URGENT = Event("approved", New), New("first", "urgent")


def approvals(kind, how):
    m, approved = Machine("m"), Event("approved", kind)
    if how == "needs":

        @m.state(needs=(approved,))
        async def decide(approval: kind) -> list[str]:
            return [approval.by]

    else:

        @m.state
        async def collect() -> list[str]:
            names = []
            try:
                while True:
                    names.append((await wait(approved, timeout=60)).by)
            except WaitTimeout:
                return names

    return m


@pytest.fixture
async def blocked(start, store):
    """Gives an old worker, and a run that it cannot continue for the first of two signals."""
    clock = VirtualClock()

    async def blocked(how, second=True):
        old = await start(m := approvals(Old, how), clock=clock)
        await (await old.start(m, id="x")).until_waiting()
        run = await client.get("x")
        await run.signal(*URGENT)
        reason = (await reaches(run, "blocked")).reason
        assert all(part in reason for part in ("'approved'", "note", "force=True"))
        if second:
            await run.signal("approved", {"by": "second"})
        return old, run, clock

    async with Client(store(), clock=clock) as client:
        yield blocked


@pytest.mark.parametrize(("how", "names"), [("wait", ["first", "second"]), ("needs", ["first"])])
async def test_an_unreadable_signal_keeps_its_place_for_a_worker_that_can_read_it(start, blocked, how, names):
    old, run, clock = await blocked(how)
    await clock.advance(3600)
    await old.aclose()
    await start(approvals(New, how), clock=clock)
    assert await run.result() == names


@pytest.mark.parametrize("how", ["wait", "needs"])
async def test_force_rejects_an_unreadable_signal_and_the_next_takes_its_place(blocked, how):
    _, run, _ = await blocked(how)
    await run.retry()
    await reaches(run, "blocked")
    await run.retry(force=True)
    assert await run.result() == ["second"]
    assert [event.value["event"] async for event in run.history() if event.kind == "rejected"] == ["approved"]


@in_memory
async def test_a_wait_keeps_its_deadline_when_its_signal_is_rejected(blocked):
    _, run, clock = await blocked("wait", second=False)
    await clock.advance(50)
    await run.retry(force=True)
    await reaches(run, "waiting")
    await clock.advance(11)
    assert (await run.describe()).status == "completed"


@in_memory
async def test_a_signal_sent_after_the_deadline_does_not_replace_a_rejected_one(blocked):
    _, run, clock = await blocked("wait", second=False)
    await clock.advance(3600)
    await run.signal("approved", {"by": "late"})
    await reaches(run, "blocked")
    await run.retry(force=True)
    assert await run.result() == []


@in_memory
async def test_a_state_whose_need_was_rejected_waits_for_another(blocked):
    _, run, _ = await blocked("needs", second=False)
    await run.retry(force=True)
    await reaches(run, "waiting")
    await run.signal("approved", {"by": "third"})
    assert await run.result() == ["third"]


@in_memory
async def test_an_earlier_force_rejects_no_signal_that_was_readable_then(start):
    def release(kind):
        m = Machine("m")

        @m.state
        async def decide() -> str:
            approval = await wait(Event("approved", kind))
            if broken:
                raise ConnectionError
            await wait("go")
            return approval.by

        return m

    broken = True
    new = await start(m := release(New))
    run = await new.start(m, id="x")
    await run.signal(*URGENT)
    await failure(run)
    broken = False
    await run.retry(force=True)
    await run.until_waiting()
    await new.aclose()
    run = await (await start(release(Old))).get("x")
    await run.signal("go")
    await run.until_waiting()
    assert (await run.describe()).status == "blocked"


@pytest.mark.parametrize("early", [False, True], ids=["while it runs", "before any worker"])
async def test_a_signal_named_like_a_state_reaches_waits_and_is_not_its_result(start, store, early):
    m = Machine("m")

    @m.state
    async def approve() -> bool:
        return not await wait("approve")

    @m.state(needs=(approve,))
    async def pay(approved: bool) -> bool:
        return approved

    async with Client(store()) as client:
        run = await client.start(m)
        if not early:
            await start(m)
            await run.until_waiting()
        await run.signal("approve", True)
        await start(m)
        assert await run.result() is False


@pytest.mark.parametrize("output", [None, "verdict"])
@pytest.mark.parametrize("early", [False, True], ids=["once it is added", "before it is added"])
@in_memory
async def test_a_signal_is_not_the_result_of_an_added_state_either(start, output, early):
    m = Machine("m", result="pay")

    @m.task
    async def judge() -> str:
        await wait("judge now")
        return "the state's"

    @m.task
    async def pay(verdict: str) -> str:
        return verdict

    @m.state
    async def plan() -> None:
        await wait("plan now")
        add_state("pay", pay, needs=add_state("judge", judge, output=output))

    run = await (await start(m)).start(m)
    forged = output or "judge"
    for name in (forged, "plan now") if early else ("plan now", forged):
        await run.signal(name, "the signal's")
        await run.until_waiting()
    await run.signal("judge now")
    assert await run.result() == "the state's"


@in_memory
async def test_a_signal_is_not_the_result_of_a_run_or_of_a_rewound_state(start):
    m = Machine("m")

    @m.state
    async def decide() -> str:
        return await wait("go")

    run = await (await start(m)).start(m)
    await run.signal("decide", "forged")
    await run.signal("go", "first")
    assert await run.result() == "first"
    await run.rewind("decide")
    await run.signal("go", "second")
    assert ((await stopped(run)).status, await run.result()) == ("completed", "second")

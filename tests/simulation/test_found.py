"""Faults that the simulation found, each cut down to what shows it."""

import asyncio
import contextlib
import math

import pytest

from asyncflow import (
    Client,
    Machine,
    Retry,
    RunCancelled,
    RunFailed,
    Runtime,
    child,
    current,
    fork,
    sleep,
    timeout,
    wait,
)
from asyncflow.client.repairs import repair
from asyncflow.core import records as r
from asyncflow.core.fold import apply
from asyncflow.core.names import CALL
from asyncflow.core.state import RunState
from asyncflow.runtime.durable import children
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Mail
from asyncflow.testing import VirtualClock
from tests.support import eventually, forever, kinds, reaches


@pytest.fixture
def store():
    memory = Memory()
    return lambda: MemoryStore(memory)


@pytest.fixture
def log():
    return []


@pytest.fixture
def m(log):
    """A machine with a task that logs, one that cleans up after a cancel, and one that fails until retried."""
    m = Machine("m")

    @m.task
    async def note(text: str) -> str:
        log.append(text)
        return text

    @m.task
    async def hold(_: int = 0) -> None:
        await note("take")
        try:
            await wait("never")
        finally:
            await note("release")

    @m.task
    async def fail_once() -> None:
        await wait("fail")
        if "failed" not in log:
            log.append("failed")
            raise ValueError

    m.note, m.hold, m.fail_once = note, hold, fail_once
    return m


async def cancelled(run):
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()


async def failed(run):
    await run.signal("fail")
    with pytest.raises(RunFailed):
        await run.result()


async def test_a_call_by_a_forks_source_cleans_up_when_the_parked_run_is_cancelled(start, m, log):
    async def items():
        yield await m.hold()

    @m.state
    async def main() -> None:
        await fork(m.hold, items())

    run = await (await start(m, park_after=0)).start(m)
    await run.until_waiting()
    await cancelled(run)
    assert log == ["take", "release"]


async def test_a_fork_that_a_rerun_leaves_at_once_is_still_cancelled(start, m, log):
    @m.task
    async def branch(n: int) -> None:
        await (m.hold() if n else asyncio.sleep(0))

    @m.state
    async def main() -> None:
        async with timeout(999):
            async for _ in fork(branch, range(2)):
                await wait("go")
                break

    run = await (await start(m, park_after=0)).start(m)
    await run.until_waiting()
    await run.signal("go")
    await run.result()
    assert log == ["take", "release"]


async def test_a_cancelled_state_gives_up_its_slot_to_the_clean_up_beneath_it(start, m, log):
    @m.task
    async def branch(n: int) -> None:
        await (m.hold() if n else wait("go"))

    @m.state
    async def main() -> None:
        async for _ in fork(branch, range(2)):
            log.append("busy")
            await forever()

    run = await (await start(m, concurrency=1)).start(m)
    await run.until_waiting()
    await run.signal("go")
    await eventually(lambda: "busy" in log)
    await cancelled(run)
    assert log == ["take", "busy", "release"]


async def test_clean_up_never_gets_the_key_of_a_call_that_began_unrecorded(start, store, m):
    keys = {}

    @m.task
    async def pay(what: str) -> None:
        keys[what] = current().idempotency_key
        if what == "charge":
            await store().seize("x", math.inf)
            await forever()

    @m.state
    async def main() -> None:
        await m.note("begin")
        try:
            await pay("charge")
        finally:
            await pay("refund")

    run = await (await start(m)).start(m, id="x")
    await eventually(lambda: keys)
    await cancelled(run)
    assert keys["charge"] != keys["refund"]


async def test_a_deadline_does_not_overtake_an_outcome_that_waits_for_a_slot(start, store, m):
    ended = asyncio.Event()

    @m.state
    async def main() -> str:
        try:
            async with timeout(0.05):
                return await wait("go")
        finally:
            ended.set()

    @m.state
    async def hog() -> None:
        await ended.wait()

    async with Client(store()) as client:
        await (await client.start(m, id="x")).signal("go", "in time")
    assert (await (await start(m, concurrency=1)).run(m, id="x"))["main"] == "in time"


async def test_the_end_of_an_abandoned_call_keeps_its_place_among_deadlines(start, m, log):
    @m.task
    async def slow_to_stop() -> None:
        try:
            await wait("never")
        finally:
            await sleep(20)

    @m.state
    async def main() -> None:
        with contextlib.suppress(TimeoutError):
            async with timeout(20):
                with contextlib.suppress(TimeoutError):
                    async with timeout(10):
                        await slow_to_stop()
                log.append("the outer deadline was met")
        await sleep(60)

    await (await start(m, park_after=0, clock=VirtualClock())).run(m)
    assert not log


async def test_a_timer_that_a_retry_set_anew_does_not_beat_what_had_beaten_it(start, store, m, log):
    @m.state(retry=Retry(delay=0))
    async def main() -> None:
        async with timeout(10):
            if log == ["in time"]:
                log.append("stopped")
                await forever()
            await asyncio.wait([asyncio.create_task(m.note("in time"))])
        assert current().attempt > 1

    first = await start(m, clock=VirtualClock())
    await first.start(m, id="x")
    await eventually(lambda: "stopped" in log)
    await first.aclose()
    await (later := VirtualClock()).advance(60)
    run = await (await start(m, clock=later)).get("x")
    await run.result()
    assert (await kinds(run)).count(("retrying", "main")) == 1


async def test_a_signal_that_a_full_poll_left_out_is_not_folded_again_by_the_next(start, m):
    @m.state
    async def main() -> None:
        await wait("never")

    runtime = await start(m)
    await (run := await runtime.start(m, id="x")).until_waiting()
    first, second = (Mail(n, "x", 0.0, r.encode(r.Signalled("go", b"%d" % n)), None) for n in (101, 102))
    for poll in ([first, second], [first], [second]):
        runtime._worker.table.runs["x"].receive(poll, 0.0)
    assert [event.value["value"] async for event in run.history() if event.kind == "signalled"] == [101, 102]


async def test_a_result_reaches_a_worker_that_does_not_know_that_it_lost_the_run(start, store, m):
    @m.state
    async def main() -> int:
        return await wait("go")

    stale = await start(m, park_after=999)
    run, bystander = await stale.start(m, id="x"), await stale.start(m)
    await run.until_waiting()
    watching = asyncio.create_task(bystander.result())
    stale._worker.table.room = lambda: 0
    await store().seize("x", 0)
    elsewhere = await (await start(m)).get("x")
    await elsewhere.signal("go", 7)
    await elsewhere.result()
    await asyncio.sleep(0.1)
    assert await run.result() == 7
    await bystander.signal("go", 0)
    await watching


async def test_a_child_that_completed_before_its_cancel_is_not_run_again_by_a_retry(start, m, log):
    worker, worked = Machine("worker"), asyncio.Event()

    @worker.state
    async def work() -> None:
        log.append("worked")
        worked.set()

    @m.state(retry=Retry(delay=0))
    async def main() -> None:
        call = asyncio.create_task(child(worker))
        await worked.wait()
        assert current().attempt > 1
        await call

    await (await start(m, worker)).run(m)
    assert log == ["worked"]


async def test_a_parent_follows_a_child_that_someone_else_retried_just_before_it(start, m, monkeypatch):
    parent = Machine("parent")

    @m.state
    async def work() -> int:
        await m.fail_once()
        return 7

    @parent.state
    async def main() -> int:
        return await child(m, id="kid")

    async def second_to_mend(*arguments):
        await repair(*arguments)
        await repair(*arguments)

    monkeypatch.setattr(children, "repair", second_to_mend)
    runtime = await start(parent, m)
    run = await runtime.start(parent)
    await run.until_waiting()
    await (await runtime.get("kid")).signal("fail")
    with pytest.raises(RunFailed):
        await run.result()
    await run.retry()
    assert await run.result() == 7


async def test_a_task_on_another_list_that_was_undone_is_redone_under_new_keys(start, m, log):
    keys = []

    @m.task(task_list="elsewhere")
    async def book() -> None:
        keys.append(current().idempotency_key)
        try:
            await sleep(0 if "failed" in log and "undone" in log else 999)
        except asyncio.CancelledError:
            await m.note("undone")
            raise

    @m.state
    async def main() -> None:
        await asyncio.gather(m.fail_once(), book())

    run = await (await start(m)).start(m)
    await run.until_waiting()
    await failed(run)
    await run.retry()
    await run.result()
    assert len(set(keys)) == 2


async def test_a_cancel_that_has_not_reached_a_branch_costs_it_no_attempts(start, m, log):
    @m.task
    async def hold_until_cancelled() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await wait("never")

    @m.task(retry=Retry(delay=0))
    async def branch(n: int) -> int:
        if n and current().attempt == 1:
            await hold_until_cancelled()
            raise ValueError
        return n

    @m.state
    async def main() -> list[str]:
        _, results = await asyncio.gather(m.fail_once(), fork(branch, range(2), return_exceptions=True))
        return [str(each) for each in results]

    run = await (await start(m)).start(m)
    await run.until_waiting()
    await failed(run)
    await run.retry()
    assert await run.result() == ["0", "1"]


def test_a_retry_takes_back_the_abandoning_of_a_stopped_sources_call():
    state, join = RunState(), f"main{CALL}fork"
    call = f"{join}{CALL}page"
    for record in [
        r.Started("m", b"0", True, ""),
        r.Declared((("main", ()),), None),
        r.Forked(join, "task", ()),
        r.Called(call, "page", ()),
        r.Done(call, b"0"),
        r.Abandoned(join),
        r.Abandoned(call),
        r.Stopped(join),
        r.Retrying("main", r.Failure("ValueError", "", "", "main"), 0.0, reopen=(join,)),
    ]:
        apply(state, record)
    assert not state.nodes[call].abandoned


@pytest.mark.parametrize("recorded", [True, False])
async def test_a_retry_times_a_block_anew_only_if_it_has_nothing_to_replay(start, m, recorded):
    @m.task
    async def step() -> None: ...

    @m.state(retry=Retry(attempts=2, delay=0))
    async def main() -> bool:
        try:
            async with timeout(0.5):
                if recorded:
                    await step()
                await asyncio.sleep(0 if current().attempt == 1 else 1)  # as if it queued for a slot
        except TimeoutError:
            return False
        assert current().attempt == 2
        return True

    assert await (await start(m)).run(m) == recorded


async def test_a_retry_goes_on_with_what_a_cancel_stopped_beneath_a_call_that_then_failed(start):
    m, begun, mended = Machine("m"), [], []

    @m.task
    async def slow(spiteful: bool) -> int:
        if mended:
            return 1
        begun.append(spiteful)
        try:
            await asyncio.Future()
        finally:
            if spiteful:
                await asyncio.sleep(0.05)
                raise ValueError

    @m.task
    async def both() -> int:
        return sum(await asyncio.gather(slow(False), slow(True)))

    @m.task
    async def broken() -> None:
        if not mended:
            await eventually(lambda: len(begun) == 2)
            raise KeyError

    @m.state
    async def main() -> int:
        async with asyncio.TaskGroup() as group:
            total = group.create_task(both())
            group.create_task(broken())
        return total.result()

    run = await (await start(m)).start(m)
    with pytest.raises(RunFailed):
        await run.result()
    mended.append(True)
    await run.retry()
    assert await run.result() == 2


async def test_a_retry_frees_a_quarantined_run_and_leaves_its_compensated_failure(start, m, log):
    memory = Memory()

    @m.task
    async def charge() -> None:
        log.append("charge")
        raise ValueError

    @m.state
    async def pay() -> None:
        try:
            await charge()
        finally:
            await m.tasks["note"]("refund")

    @m.state
    async def linger() -> None:
        await wait("go")

    async with Runtime(m, store=MemoryStore(memory)) as first:
        await (await first.start(m, id="x")).until_waiting()
    memory.runs["x"].row.crashes = 5
    run = await (await start(m, store=MemoryStore(memory))).get("x")
    await run.signal("go")
    await reaches(run, "blocked")
    await run.retry()
    with pytest.raises(RunFailed):
        await run.result()
    assert log == ["charge", "refund"]

"""`run.failures()`, and what a run's row says of it."""

import asyncio
import dataclasses

import pytest

from asyncflow import (
    Client,
    Machine,
    Retry,
    RunCancelled,
    RunFailed,
    Runtime,
    TaskFailed,
    UsageError,
    add_branch,
    child,
    fork,
    sleep,
    wait,
)
from asyncflow.core import records as r
from asyncflow.runtime.worker.quarantine import GUILTY, UNPROVEN
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Append, Send
from tests.support import eventually


@pytest.fixture
def store():
    """Nothing here depends on the store, beyond what its contract says of reasons and mail."""
    memory = Memory()
    return lambda: MemoryStore(memory)


@dataclasses.dataclass
class Doc:
    sku: str
    size: int


async def failed(runtime, machine, input=None):
    run = await runtime.start(machine, input)
    with pytest.raises(RunFailed):
        await run.result()
    return run


async def listed(run):
    return [(failure.item, failure.message) async for failure in run.failures()]


async def reasons(client):
    return {info.id: info.reason async for info in client.runs()}


async def test_each_failed_branch_comes_once_with_its_item(start, m, store):
    arrived, hiccups = asyncio.Barrier(30), {4, 5}

    @m.task(retry=Retry(attempts=2, delay=0, on=ConnectionError))
    async def upload(doc: Doc) -> None:
        if doc.size in hiccups:
            hiccups.remove(doc.size)
            raise ConnectionError("once")
        if doc.size % 10 == 7:
            raise ValueError(doc.sku)

    @m.task
    async def process(doc: Doc, bucket: str) -> None:
        await arrived.wait()
        await upload(doc)

    @m.state
    async def load() -> None:
        await fork(process, [Doc(f"d{size}", size) for size in range(30)], "bucket", limit=30)

    run = await failed(await start(m), m)
    assert sorted(await listed(run), key=str) == [(Doc(f"d{size}", size), f"d{size}") for size in (17, 27, 7)]
    assert all(["in upload" in failure.traceback async for failure in run.failures()])
    async with Client(store()) as client:
        assert ({"sku": "d7", "size": 7}, "d7") in await listed(await client.get(run.id))


async def test_results_that_were_raised_are_listed_and_those_that_were_kept_are_not(start, m):
    broken = True

    @m.task
    async def check(number: int) -> None:
        if number % 2 and broken:
            raise ValueError(str(number))

    @m.state
    async def load() -> None:
        await fork(check, [-1], return_exceptions=True)
        for outcome in await fork(check, range(1400), return_exceptions=True):
            if isinstance(outcome, TaskFailed):
                raise outcome

    run = await failed(await start(m), m)
    assert sorted(await listed(run)) == [(number, str(number)) for number in range(1, 1400, 2)]
    broken = False
    await run.retry()
    await run.result()
    assert await listed(run) == []


async def test_failures_are_found_beneath_forks_children_and_task_lists(start, m):
    junior = Machine("junior")

    async def raise_any(outcomes):
        if errors := [each for each in await outcomes if isinstance(each, TaskFailed)]:
            raise errors[0]

    @m.task
    async def leaf(name: str, suffix: str = "") -> None:
        raise ValueError(name + suffix)

    @m.task(task_list="far")
    async def far_leaf(name: str) -> None:
        raise ValueError(name)

    @m.task(task_list="far")
    async def far_fork() -> None:
        await raise_any(fork(leaf, ["far 1", "far 2"], return_exceptions=True))

    @junior.task
    async def part(name: str) -> None:
        raise ValueError(name)

    @junior.state
    async def spread() -> None:
        await raise_any(fork(part, ["child 1", "child 2"], return_exceptions=True))

    @junior.state
    async def alone() -> None:
        raise ValueError("child's state")

    @m.task
    async def outer(way: str) -> None:
        match way:
            case "nested":
                await raise_any(fork(leaf, ["inner 1", "inner 2"], return_exceptions=True))
            case "child":
                await child(junior)
            case "call":
                await far_fork()
            case "branches":
                await fork(far_leaf, ["far branch"])
            case "added":
                add_branch(leaf, "added", "!")

    @m.state
    async def wide() -> None:
        await raise_any(fork(outer, ["nested", "child", "call", "branches", "added"], return_exceptions=True))

    @m.state
    async def plain() -> None:
        await leaf("a call")

    own = ["inner 1", "inner 2", "child 1", "child 2", "far 1", "far 2", "far branch"]
    others = [(None, "a call"), ("child", "child's state"), (("added", "!"), "added!")]
    found = await listed(await failed(await start(m, junior), m))
    assert sorted(found, key=str) == sorted([(name, name) for name in own] + others, key=str)


async def test_a_row_says_what_its_run_waits_for(start, m, park_after):
    @m.task(retry=Retry(delay=3600, max_delay=3600))
    async def dial() -> None:
        raise ConnectionError("no line")

    @m.state
    async def sibling(way: str) -> None:
        if way == "failure":
            raise ValueError("no stock")

    @m.state
    async def main(way: str) -> None:
        match way:
            case "pause":
                await dial()
            case "timer":
                await sleep(3600)
            case "parent":
                await child(m, "event", id="junior")
            case _:
                await wait("approval")

    runtime = await start(m, park_after=park_after)
    for way in "event", "pause", "timer", "parent", "failure":
        await (await runtime.start(m, way, id=way)).until_waiting()
    assert await reasons(runtime) == {
        "event": "it waits for the event 'approval'",
        "junior": "it waits for the event 'approval'",
        "pause": "main/dial#0 waits for its next attempt, after ConnectionError: no line",
        "timer": "it waits for a timer",
        "parent": "it waits for a child run of 'm'",
        "failure": "state 'sibling' failed with ValueError: no stock",
    }
    run = await runtime.get("event")
    await run.signal("approval")
    await run.result()
    assert (await reasons(runtime))["event"] is None


async def test_a_cancelled_run_says_that_its_clean_up_failed(start, m):
    @m.task
    async def refund() -> None:
        raise OSError("the bank is shut")

    @m.state
    async def order() -> None:
        try:
            await wait("approval")
        finally:
            await refund()

    runtime = await start(m)
    run = await runtime.start(m)
    await run.until_waiting()
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    reason = "its clean-up failed: state 'order/refund#0' failed with OSError: the bank is shut"
    assert (await reasons(runtime))[run.id] == (await run.describe()).reason == reason
    assert await listed(run) == []


async def test_a_run_is_not_mended_while_a_cancel_waits_for_a_worker(m, store):
    @m.state
    async def crack() -> None:
        raise ValueError

    async with Runtime(m, store=store()) as runtime:
        id = (await failed(runtime, m)).id
    async with Client(store()) as client:
        run = await client.get(id)
        await run.cancel()
        for mending in run.retry(), run.rewind("crack"):
            with pytest.raises(UsageError, match="a cancel has been requested"):
                await mending
        described = await run.describe()
        assert described.status == "failed" and described.reason.startswith("a cancel has been requested")


async def test_a_cancel_that_came_too_late_does_not_end_a_rewind(start, m, store):
    late = [r.encode(r.Cancelled())]

    @m.state
    async def finish() -> str:
        if late:  # straight to the store, so that the run ends before its worker has looked for mail
            await store().commit([Send("a", "key", late.pop(), 0.0)], 0.0)
        return "done"

    run = await (await start(m)).start(m, id="a")
    assert await run.result() == "done" and await store().inbox("a", 1)
    await run.rewind("finish")
    assert await run.result() == "done"


async def test_a_run_that_was_blocked_before_it_read_its_cancel_can_be_freed_to_read_it(start, m, store):
    @m.state
    async def linger() -> None:
        await wait("never")

    async with Client(store()) as client:
        run = await client.start(m)
        await run.cancel()
        row = await store().seize(run.id, 0.0)
        await store().commit([Append(run.id, row.epoch, row.seq, [], "blocked", "it kills workers", True)], 0.0)
        assert (await run.describe()).status == "blocked"
        await run.retry()
        assert (await run.describe()).status == "running"
        await start(m)
        with pytest.raises(RunCancelled):
            await run.result()


async def test_a_suspect_that_comes_to_rest_is_not_taken_for_a_killer(m):
    @m.state
    async def linger() -> None:
        await wait("go")

    memory = Memory()
    async with Runtime(m, store=MemoryStore(memory)) as runtime:
        await (await runtime.start(m, id="a")).until_waiting()
    store = MemoryStore(memory)
    row = await store.seize("a", 0.0)
    await store.commit([Append("a", row.epoch, row.seq, [], "running", UNPROVEN, True, 0.0)], 0.0)
    memory.runs["a"].row.crashes = GUILTY
    async with Runtime(m, store=store, park_after=0) as runtime:
        run = await runtime.get("a")
        await run.until_waiting()
        await eventually(lambda: memory.runs["a"].row.owner is None)
        await run.signal("go")
        await run.until_waiting()
        assert (await run.describe()).status == "completed"

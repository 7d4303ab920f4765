"""Resuming costs what is live, not what has happened."""

import asyncio
import contextlib
import sqlite3

import pytest

from asyncflow import Machine, ReadAllEvents, ReadFirstPage, Runtime, TaskList, add_state, again, fork, wait
from asyncflow.stores import from_url
from asyncflow.tuning import Tuning
from tests.history.strategies import Spy
from tests.support import eventually

one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])

looping, wide, forking = Machine("looping"), Machine("wide"), Machine("forking")


@looping.task
async def same(n: int) -> int:
    return n


@looping.state
async def loop(left: int, total: int = 0) -> int:
    return again(left - 1, total + await same(left)) if left else total + await wait("go")


@wide.state
async def calls(count: int) -> int:
    return sum(await asyncio.gather(*[same(n + 1) for n in range(count)])) + await wait("go")


@forking.state
async def branches(count: int) -> int:
    return sum(await fork(same, range(1, count + 1))) + await wait("go")


MACHINES = looping, wide, forking


def watched(store):
    """The store, and a list that gathers the number of events in each read from it."""
    store, counts = from_url(store) if isinstance(store, str) else store, []
    read = store.read

    async def counting(*args):
        batches = await read(*args)
        counts.append(sum(batch.count for batch in batches))
        return batches

    store.read = counting
    return store, counts


async def leave_waiting(store, machine, count, **options):
    """Gives the `seq` of the newest event and of the checkpoint."""
    inner, _ = watched(store())
    async with Runtime(*MACHINES, store=inner, **options) as runtime:
        await (await runtime.start(machine, count, id="r")).until_waiting()

        async def checkpointed():
            [row] = await inner.get(["r"])
            return row.checkpoint and (row.seq, row.checkpoint)

        return await eventually(checkpointed)


async def resume(store, count, strategy=None):
    """Finish the run. Gives the events that the strategy yielded, and how many the store was asked for."""
    spy, (inner, counts) = Spy(strategy or ReadAllEvents(20)), watched(store())
    async with Runtime(*MACHINES, store=inner, task_lists=[TaskList(read_strategy=spy)]) as runtime:
        await (run := await runtime.get("r")).signal("go", 7)
        assert await run.result() == count * (count + 1) // 2 + 7
    return [seq for page in spy.readings[0] for seq in page], sum(counts)


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.name)
async def test_pages_are_pulled_only_back_to_the_newest_checkpoint(store, no_faults, machine):
    head, checkpoint = await leave_waiting(store, machine, 300)
    pulled, _ = await resume(store, 300)
    assert pulled[0] == head
    assert 1 < checkpoint - 20 < pulled[-1] <= checkpoint + 1


async def test_the_gap_between_a_first_page_and_the_checkpoint_is_filled(store, no_faults):
    head, checkpoint = await leave_waiting(store, looping, 100)
    assert head - checkpoint > 2
    assert (await resume(store, 100, ReadFirstPage(2)))[0] == [head, head - 1]


@one_loop
async def test_a_long_loop_resumes_from_a_bounded_number_of_events(store, no_faults):
    head, _ = await leave_waiting(store, looping, 1000)
    pulled, read = await resume(store, 1000)
    assert head > 3000
    assert len(pulled) <= read < 500


@one_loop
async def test_a_large_live_state_is_checkpointed_aside(store, no_faults):
    _, checkpoint = await leave_waiting(store, wide, 400, tuning=Tuning(checkpoint_at_once=0, checkpoint_piece=50))
    assert (await resume(store, 400))[0][-1] > checkpoint - 20 > 1


@one_loop
async def test_a_large_state_gets_no_checkpoint_that_is_bigger_than_its_history(start):
    m = Machine("m")

    @m.task
    async def part(_: None = None) -> None: ...

    @m.state
    async def main() -> None:
        for n in range(500):
            add_state(str(n), part)
        add_state("end", part, needs="go")

    runtime = await start(m, tuning=Tuning(checkpoint_at_once=0), park_after=0)
    for _ in range(2):  # the second time it has been loaded, which is when one that is due cannot be missed
        await (run := await runtime.start(m, id="x")).until_waiting()
        await run.signal("other")
    assert len([event async for event in run.history()]) > 500
    assert (await (await runtime.connection()).row("x")).checkpoint == 0


@one_loop
async def test_a_large_run_that_parks_at_once_still_gets_checkpoints(store, no_faults):
    m = Machine("m")

    @m.state
    async def count(left: int) -> int:
        await wait("tick")
        return again(left - 1) if left else 0

    spy = Spy(ReadAllEvents(20))
    options = {"park_after": 0, "task_lists": [TaskList(read_strategy=spy)], "tuning": Tuning(checkpoint_at_once=0)}
    async with Runtime(m, store=store(), **options) as runtime:
        run = await runtime.start(m, 100)
        for _ in range(100):
            await run.signal("tick")
            await run.until_waiting()
    assert sum(map(len, spy.readings[-1])) < 300


@one_loop
@pytest.mark.parametrize(
    "damage",
    [
        "update checkpoints set body = cast(substr(body, 1, length(body) - 1) as blob)",
        "update checkpoints set body = zeroblob(length(body)) where piece = 1",
        "update checkpoints set body = x''",
        "delete from checkpoints where piece = 1",
        "delete from checkpoints",
    ],
)
async def test_a_damaged_checkpoint_is_ignored(tmp_path, no_faults, damage):
    def store():
        return f"sqlite:///{tmp_path}/store.db"

    head, _ = await leave_waiting(store, wide, 200, tuning=Tuning(checkpoint_piece=50))
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
        assert db.execute(damage).rowcount
    assert (await resume(store, 200))[0] == list(range(head, 0, -1))


@one_loop
async def test_a_damaged_history_blocks_its_run_alone(tmp_path, no_faults):
    url = f"sqlite:///{tmp_path}/store.db"
    async with Runtime(*MACHINES, store=url) as runtime:
        for id in "damaged", "sound":
            await (await runtime.start(looping, 3, id=id)).until_waiting()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
        db.execute("update history set body = zeroblob(length(body)) where run = 1 and seq > 1")
    async with Runtime(*MACHINES, store=url) as runtime:
        damaged, sound = await runtime.get("damaged"), await runtime.get("sound")
        await damaged.signal("go", 1)
        await sound.signal("go", 1)
        assert await sound.result() == 7

        async def blocked():
            return [info async for info in runtime.runs(status="blocked")]

        [info] = await eventually(blocked)
        assert "run 'damaged' is damaged in the batch at event" in info.reason

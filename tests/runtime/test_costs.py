"""Costs follow the job. These tests count reads, bytes and objects, and time nothing."""

import asyncio
import contextlib
import random
import time
from collections import Counter

import asyncpg
import attrs
import pytest

from asyncflow import Machine, RunFailed, Runtime, Schedule, TaskFailed, again, child, emit, fork, wait
from asyncflow.core import checkpoint
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.postgres.schema import FORMAT
from asyncflow.stores.protocol import UNLISTED
from asyncflow.stores.sqlite.reads import scan
from asyncflow.tuning import DEFAULT

pytestmark = pytest.mark.usefixtures("no_faults")


class Metered(MemoryStore):
    """Counts what is asked of it. Its reads suspend, as a database's do."""

    def __init__(self, memory):
        super().__init__(memory)
        self.used = Counter()

    async def read(self, *args):
        await asyncio.sleep(0)
        batches = await super().read(*args)
        self.used.update(queries=1, bytes=sum(len(batch.body) for batch in batches))
        return batches

    async def get(self, ids):
        self.used.update(queries=1)
        return await super().get(ids)

    async def watched_by(self, id):
        self.used.update(queries=1)
        return await super().watched_by(id)


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize("shape", ["calls", "children", "branches"])
async def test_replaying_work_that_ended_out_of_order_reads_the_history_a_few_times(shape, count):
    m, other, memory, text = Machine("m"), Machine("other"), Memory(), "x" * 20_000
    gates, begun, all_begun = [asyncio.Event() for _ in range(count)], [], asyncio.Event()

    @m.task
    async def echo(number: int, text: str) -> str:
        begun.append(number)
        if len(begun) == count:
            all_begun.set()
        await gates[number].wait()
        return text

    @other.state
    async def relay(job: tuple[int, str]) -> str:
        return await echo(*job)

    @m.task
    async def branch(number: int) -> str:
        echoed = await echo(number, text)
        await wait("go")
        return echoed

    @m.state
    async def main() -> bool:
        if shape == "branches":
            return await fork(branch, range(count)) == [text] * count
        calls = [echo(n, text) if shape == "calls" else child(other, (n, text)) for n in range(count)]
        echoed = await asyncio.gather(*calls)
        await wait("go")
        return echoed == [text] * count

    async with Runtime(m, other, store=MemoryStore(memory), concurrency=3 * count) as runtime:
        run = await runtime.start(m, id="run")
        await all_begun.wait()
        for gate in random.Random(0).sample(gates, count):
            gate.set()
        while sum([event.kind in ("done", "returned") async for event in run.history()]) < count:
            await asyncio.sleep(0)
        await run.until_waiting()
    async with Runtime(m, other, store=(store := Metered(memory))) as runtime:
        run = await runtime.get("run")
        for _ in range(count if shape == "branches" else 1):
            await run.signal("go")
        assert await run.result() is True
    assert len(begun) == count
    assert store.used["bytes"] < 6 * (2 * count * len(text))


def family(count, named):
    parent, kid, ended = Machine("parent"), Machine("kid"), asyncio.Queue()

    @kid.state
    async def hold(number: int) -> int:
        await wait("go")
        return number

    @parent.task
    async def place(number: int) -> int:
        result = await child(kid, number, id=f"kid-{number}" if named else None)
        ended.put_nowait(result)
        return result

    @parent.state
    async def main() -> list[int]:
        return await fork(place, range(count))

    return parent, kid, ended


@pytest.mark.parametrize("count", [40, 400])
@pytest.mark.parametrize("named", [True, False])
async def test_one_childs_end_costs_a_parked_parent_a_few_queries(named, count):
    memory, (parent, kid, ended) = Memory(), family(count, named)
    async with Runtime(parent, kid, store=MemoryStore(memory)) as runtime:
        await (await runtime.start(parent, id="parent")).until_waiting()
        first, *others = [info.id async for info in runtime.runs(kid)]
    async with Runtime(parent, kid, store=(store := Metered(memory))) as runtime:
        await (await runtime.get(first)).signal("go")
        await ended.get()
        run = await runtime.get("parent")
        while (await MemoryStore(memory).get(["parent"]))[0].status != "waiting":  # until_waiting() reads each child
            await asyncio.sleep(0)
        assert store.used["queries"] < 30
        for id in others:
            await (await runtime.get(id)).signal("go")
        assert await run.result() == list(range(count))


async def test_a_child_that_ends_while_its_parent_asks_after_it_is_not_missed():
    memory, (parent, kid, _) = Memory(), family(2, True)

    class Late(MemoryStore):
        async def watched_by(self, id):
            rows = await super().watched_by(id)
            if id == "parent" and rows:
                await (last := await runtime.get("kid-1")).signal("go")
                await last.result()
                while await self.inbox(id, 1):
                    await asyncio.sleep(0)
            return rows

    async with Runtime(parent, kid, store=MemoryStore(memory)) as runtime:
        await (await runtime.start(parent, id="parent")).until_waiting()
    async with Runtime(parent, kid, store=Late(memory)) as runtime:
        await (await runtime.get("kid-0")).signal("go")
        assert await (await runtime.get("parent")).result() == [0, 1]


def pipeline(rounds):
    m, taken = Machine("pipeline"), []

    @m.state
    async def produce(number: int = 0) -> None:
        emit("job", f"{number:01000}")
        return again(number + 1) if number + 1 < rounds else None

    @m.state
    async def consume(number: int = 0) -> None:
        if number == rounds:
            await wait("never")
        taken.append(int(await wait("job")))
        return again(number + 1)

    return m, taken


@pytest.mark.parametrize("rounds", [30, 300])
async def test_a_loop_keeps_none_of_the_events_of_its_earlier_rounds(rounds):
    m, taken = pipeline(rounds)
    async with Runtime(m, store="memory://") as runtime:
        await (await runtime.start(m, id="run")).until_waiting()
        connection = await runtime.connection()
        state = await connection.state(await connection.row("run"))
    assert taken == list(range(rounds))
    assert sum(map(len, checkpoint.pieces(state, 100))) < 3000


@pytest.mark.parametrize("records", [8, 10**6], ids=["checkpoints", "none"])
async def test_a_loop_that_starts_over_gets_the_events_of_its_earlier_rounds_once_more(start, records):
    m, taken = pipeline(20)
    runtime = await start(m, tuning=attrs.evolve(DEFAULT, checkpoint_records=records))
    await (run := await runtime.start(m)).until_waiting()
    for state, from_start, times in [
        ("consume", False, 0),
        ("consume", True, 1),
        ("consume", True, 1),
        ("produce", False, 1),
        ("produce", True, 1),
        ("consume", True, 1),
    ]:
        taken.clear()
        await run.rewind(state, from_start=from_start)
        await run.until_waiting()
        assert taken == list(range(20)) * times
        connection = await runtime.connection()
        assert "job" not in (await connection.state(await connection.row(run.id))).unconsumed


@pytest.mark.parametrize(("size", "limit", "most"), [(100_000, None, 335), (1_000_000, None, 33), (100_000, 400, 400)])
async def test_a_large_shared_value_is_copied_for_a_few_branches_at_a_time(size, limit, most):
    m, loop, full = Machine("m"), asyncio.get_running_loop(), asyncio.Event()
    live, this_turn, peaks = set(), [], Counter()

    @m.task
    async def use(number: int, table: list[str]) -> int:
        table.append("mine")
        live.add(number)
        if not this_turn:
            loop.call_soon(this_turn.clear)
        this_turn.append(number)
        peaks.update(Counter(live=len(live), at_once=len(this_turn)) - peaks)
        if len(live) == most:
            loop.call_soon(full.set)
        await full.wait()
        live.remove(number)
        return len(table)

    @m.state
    async def main() -> list[int]:
        return await fork(use, range(most + 50), ["x" * size], limit=limit)

    async with Runtime(m, store="memory://") as runtime:
        assert await runtime.run(m) == [2] * (most + 50)
    assert peaks["live"] == most
    assert peaks["at_once"] * size <= 2_000_000


async def fill(url, m, count):
    async with Runtime(m, store=url) as runtime:
        await asyncio.gather(*[runtime.start(m, delay=3600) for _ in range(count)])


def idle():
    m = Machine("m")

    @m.state
    async def main() -> None: ...

    return m


async def test_opening_with_schedules_costs_the_same_however_many_runs_there_are(tmp_path, monkeypatch):
    m, steps = idle(), Counter()
    for count in 200, 2000:
        await fill(url := f"sqlite:///{tmp_path}/{count}.db", m, count)
        with monkeypatch.context() as patched:
            patched.setattr("asyncflow.stores.sqlite.reads.scan", watch_scan(steps, count))
            async with Runtime(m, store=url, schedules=[Schedule(m, f"{n} 0 1 1 *") for n in range(20)]):
                pass
    assert 0 < steps[2000] < 2 * steps[200]


def watch_scan(steps, name):
    def counted(db, *args):
        db.set_progress_handler(lambda: steps.update([name]), 1)
        try:
            return scan(db, *args)
        finally:
            db.set_progress_handler(None, 1)

    return counted


async def test_postgres_finds_a_schedules_newest_tick_without_reading_other_runs(postgres):
    await fill(f"{postgres.dsn}?schema=many_runs", idle(), 2000)
    db = await asyncpg.connect(postgres.dsn)
    try:
        async with db.transaction():
            await db.fetch("select many_runs.scan($1, $2, null, null, 1, $3)", FORMAT, f"m{UNLISTED}", UNLISTED)
            looks = await db.fetchrow(
                "select seq_scan + idx_scan, seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables "
                "where relid = 'many_runs.runs'::regclass"
            )
    finally:
        await db.close()
    assert looks[0] > 0 and looks[1] < 10


async def kept_calls(runtime):
    """The statuses of the runs of task list "far" that the shortest retention leaves."""
    store = (await runtime.connection()).store
    while await store.purge(time.time() + 60, 3):
        pass
    return sorted(row.status for row in await store.scan(f"m{UNLISTED}far", None, None, 1000))


@pytest.mark.parametrize("rounds", [2, 20])
async def test_retention_takes_the_task_list_calls_of_a_loops_past_rounds(start, rounds):
    m = Machine("m")

    @m.task(task_list="far")
    async def sync(number: int) -> None:
        if number:
            raise ValueError(number)

    @m.state
    async def serve(left: int) -> None:
        if not left:
            await wait("never")
        await fork(sync, range(2), return_exceptions=True)
        with contextlib.suppress(TaskFailed):
            await sync(1)
        return again(left - 1)

    runtime = await start(m)
    await (run := await runtime.start(m, rounds)).until_waiting()
    assert (await run.describe()).status == "waiting"
    assert await kept_calls(runtime) == []


@pytest.mark.parametrize("ending", ["retry", "cancel"])
async def test_retention_keeps_a_failed_task_list_call_only_while_a_retry_may_need_it(start, ending):
    m, charges, is_broken = Machine("m"), [], True

    @m.task
    async def charge() -> None:
        charges.append(1)

    @m.task(task_list="far")
    async def ship() -> None:
        await charge()
        if is_broken:
            raise ValueError("no van")

    @m.state
    async def main() -> None:
        await ship()

    runtime = await start(m)
    run = await runtime.start(m)
    with pytest.raises(RunFailed):
        await run.result()
    assert await kept_calls(runtime) == ["failed"]
    is_broken = False
    await getattr(run, ending)()
    while (await run.describe()).status not in ("completed", "cancelled"):
        await asyncio.sleep(0)
    assert (charges, await kept_calls(runtime)) == ([1], [])


async def test_branches_that_wait_with_a_large_shared_value_hold_up_no_others():
    m, answered = Machine("m"), asyncio.Event()

    @m.task
    async def ask(number: int, form: str) -> None:
        await wait(f"answer {number}")
        answered.set()

    @m.state
    async def main() -> None:
        await fork(ask, range(40), "x" * 2_000_000)

    async with Runtime(m, store="memory://") as runtime:
        await (await runtime.start(m)).signal("answer 39")
        await answered.wait()

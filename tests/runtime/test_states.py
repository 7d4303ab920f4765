"""Declared and added states, events between them, and a run's result."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

from asyncflow import (
    Client,
    EncodingError,
    Event,
    Machine,
    RunConflict,
    RunFailed,
    RunNotFound,
    Skip,
    UsageError,
    add_state,
    again,
    current,
    emit,
    wait,
)
from tests.support import kinds


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


async def test_uneven_paths_merge_once_with_both_values(start):
    m, merges = Machine("m"), []

    @m.state
    async def short(n: int) -> int:
        return n

    async def bump(n: int) -> int:
        return n + 1

    last = Machine.INPUT
    for step in range(4):
        last = m.state(bump, name=f"long{step}", needs=(last,))

    @m.state(needs=(short, last))
    async def merge(a: int, b: int) -> tuple[int, int]:
        merges.append((a, b))
        return a, b

    assert await (await start(m)).run(m, 10) == (10, 14)
    assert merges == [(10, 14)]


async def test_several_sinks_give_a_dict_and_plain_functions_run_on_threads(start):
    m = Machine("m")

    @m.state
    def threaded() -> bool:
        return threading.current_thread() is not threading.main_thread() and current().state == "threaded"

    @m.state
    async def pet(name: str = "Tom") -> Cat:
        return Cat(name)

    runtime = await start(m)
    assert await runtime.run(m) == {"threaded": True, "pet": Cat("Tom")}
    assert (await runtime.run(m, "Kit"))["pet"] == Cat("Kit")


async def test_a_named_result_that_never_fires_fails_the_run(start):
    m = Machine("m", result="answer")

    @m.state
    async def maybe(give: bool) -> None:
        if give:
            emit("answer", 42)

    runtime = await start(m)
    assert await runtime.run(m, True) == 42
    with pytest.raises(RunFailed, match="'answer' never fired"):
        await runtime.run(m, False)


async def test_flux_style_fork_join(start):
    m = Machine("m", result="end")

    @m.task
    async def name_of(prefix: str, pet: Cat | Dog) -> str:
        return f"{prefix}{type(pet).__name__}"

    @m.task
    async def end(*names: str) -> list[str]:
        return list(names)

    @m.state
    async def split(n: int) -> None:
        done = [add_state(f"p{i}", name_of, str(i), needs=(f"p{i}",), output=f"done{i}") for i in range(n)]
        add_state("end", end, needs=done)
        for i in range(n):
            emit(f"p{i}", Cat("x") if i % 2 else Dog("x"))

    runtime = await start(m)
    assert await runtime.run(m, 3) == ["0Dog", "1Cat", "2Dog"]
    assert await runtime.run(m, 0) == []


async def test_growth_is_dropped_with_a_failure_and_a_reused_name_fails_the_caller(start):
    m, ran = Machine("m"), []

    @m.task
    async def extra() -> None:
        ran.append("extra")

    @m.state
    async def grow(name: str) -> None:
        add_state(name, extra)
        raise ValueError("after adding")

    runtime = await start(m)
    with pytest.raises(RunFailed, match="after adding"):
        await runtime.run(m, "fresh")
    with pytest.raises(RunFailed, match=r"DefinitionError.*named 'grow'"):
        await runtime.run(m, "grow")
    assert ran == []


async def test_two_states_adding_one_name_at_once_fail_the_later(start):
    m, both = Machine("m"), asyncio.Barrier(2)

    @m.task
    async def extra() -> None: ...

    async def grow() -> None:
        add_state("shared", extra)
        await both.wait()

    m.state(grow, name="a"), m.state(grow, name="b")
    run = await (await start(m)).start(m)
    with pytest.raises(RunFailed, match="named 'shared'"):
        await run.result()
    assert (await kinds(run)).count(("done", "shared")) == 1


async def test_a_misfit_fails_that_state_alone_and_its_dependents_wait(start):
    m, ran = Machine("m"), []

    @m.state
    async def bad() -> Cat:
        return Cat(7)

    @m.state
    async def huge() -> str:
        return "x" * (33 << 20)

    @m.state
    async def sibling() -> None:
        await asyncio.sleep(0.01)
        ran.append("sibling")

    @m.state(needs=(bad,))
    async def dependent(cat: Cat) -> None:
        ran.append("dependent")

    run = await (await start(m)).start(m)
    with pytest.raises(RunFailed, match=r"EncodingError.*'bad'.*name"):
        await run.result()
    states = {state.name: state for state in (await run.describe()).states}
    assert "MiB" in states["huge"].waits_for
    assert states["dependent"].status == "pending"
    assert ran == ["sibling"]


async def test_an_emitted_value_that_does_not_fit_fails_its_consumer_until_corrected(start):
    m = Machine("m", result="use")

    @m.state
    async def send() -> None:
        emit("count", "three")

    @m.state(needs=("count",))
    async def use(count: int) -> int:
        return count

    run = await (await start(m)).start(m)
    with pytest.raises(RunFailed, match=r"'count' does not fit parameter 'count' of state 'use'"):
        await run.result()
    await run.retry(events={"count": 3})
    assert await run.result() == 3


async def test_skips_pass_down_and_a_merge_gets_none(start):
    m = Machine("m")

    @m.state(when=lambda n: n > 0)
    async def positive(n: int) -> str:
        return "+"

    @m.state(needs=(positive,))
    async def louder(sign: str) -> str:
        return sign * 2

    @m.state
    async def odd(n: int) -> str:
        if n % 2 == 0:
            raise Skip
        return "odd"

    @m.state(needs=(louder, odd))
    async def merge(a: str | None, b: str | None) -> list[str | None]:
        return [a, b]

    runtime = await start(m)
    assert [await runtime.run(m, n) for n in (1, 2, -1, -2)] == [["++", "odd"], ["++", None], [None, "odd"], None]


async def test_a_call_cannot_skip(start):
    m = Machine("m")

    @m.task
    async def skipper() -> None:
        raise Skip

    @m.state
    async def main() -> None:
        await skipper()

    with pytest.raises(RunFailed, match="only a declared or added state"):
        await (await start(m)).run(m)


async def test_again_commits_growth_and_gives_each_round_a_key(start, park_after):
    m, keys = Machine("m"), {}

    @m.task
    async def note(n: int) -> None:
        keys[n] = current().idempotency_key

    @m.state
    async def loop(n: int) -> str:
        await note(n)
        emit("tick", n)
        return again(n - 1, after=0.001 * n) if n else "end"

    @m.state
    async def listen() -> list[int]:
        return [await wait("tick") for _ in range(4)]

    assert await (await start(m, park_after=park_after)).run(m, 3) == {"loop": "end", "listen": [3, 2, 1, 0]}
    assert len(set(keys.values())) == 4


async def test_waiting_with_an_emit_pending_raises_but_a_task_may_emit(start):
    m = Machine("m", result="ask")
    reply = Event("reply", int)

    @m.task
    async def send() -> None:
        emit("question", 20)

    @m.state
    async def ask(directly: bool) -> int:
        emit("question", 20) if directly else await send()
        return await wait(reply)

    @m.state(needs=("question",))
    async def answer(n: int) -> None:
        emit(reply, n + 1)

    runtime = await start(m)
    assert await runtime.run(m, False) == 21
    with pytest.raises(RunFailed, match="emit from a task"):
        await runtime.run(m, True)


async def test_ids_are_idempotent_and_clients_see_the_same_runs(start, store):
    m, other, ran = Machine("m"), Machine("other"), []

    @m.state
    async def adopt(cat: Cat) -> Cat:
        ran.append(cat.name)
        return cat

    other.state(adopt.fn)
    runtime = await start(m, other)
    assert await asyncio.gather(*[runtime.run(m, Cat("a"), id="x") for _ in range(5)]) == [Cat("a")] * 5
    for machine, cat in (m, Cat("b")), (other, Cat("a")):
        with pytest.raises(RunConflict):
            await runtime.start(machine, cat, id="x")
    async with Client(store()) as client:
        assert await client.run("m", {"name": "a"}, id="x") == {"name": "a"}
        assert await client.run("m", {"name": "c"}, id="y") == {"name": "c"}
        with pytest.raises(RunFailed, match="does not fit"):
            await client.run("m", {"nom": "d"}, id="z")
        assert await (await client.get("y", m)).result() == Cat("c")
        assert [info.id async for info in client.runs()] == ["z", "y", "x"]
        assert [info.id async for info in client.runs(m, "failed")] == ["z"]
        with pytest.raises(RunNotFound):
            await client.get("nobody")
    assert ran == ["a", "c"]


async def test_bad_starts_are_refused_and_store_nothing(start):
    m = Machine("m")

    @m.state
    async def main(cat: Cat) -> None: ...

    runtime = await start(m)
    with pytest.raises(EncodingError, match="'main'"):
        await runtime.start(m, Dog("a"))
    for id in "", "a\x00b", "\ud800", "x" * 5000:
        with pytest.raises(ValueError, match="a run's id"):
            await runtime.start(m, Cat("a"), id=id)
    assert [info async for info in runtime.runs()] == []
    await runtime.aclose()
    with pytest.raises(UsageError, match="not open"):
        await runtime.start(m, Cat("a"))


async def test_cancelling_a_waiter_leaves_the_run_alone(start):
    m, go = Machine("m"), asyncio.Event()

    @m.state
    async def main() -> int:
        await go.wait()
        return 1

    run = await (await start(m)).start(m)
    first, second = asyncio.create_task(run.result()), asyncio.create_task(run.result())
    await asyncio.sleep(0)
    first.cancel()
    go.set()
    assert await second == 1


async def test_odd_error_text_cannot_spoil_a_commit(start):
    m = Machine("m")

    @m.state
    async def main(bad: bool) -> int:
        if bad:
            raise ValueError("nul\x00 surrogate\ud800" + "x" * 10_000_000)
        return 1

    runtime = await start(m)
    bad, good = await asyncio.gather(runtime.run(m, True), runtime.run(m, False), return_exceptions=True)
    assert good == 1
    assert bad.failure.message.startswith("nul\\x00 surrogate\\ud800")
    assert len(bad.failure.message) < 30_000

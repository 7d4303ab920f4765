"""Read by mypy and never run. A call that must not type-check has a `type: ignore`, which is an error if unused."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, assert_type

from asyncflow import (
    Asked,
    Client,
    Event,
    Machine,
    Request,
    Retry,
    Run,
    Runtime,
    add_branch,
    add_state,
    child,
    current,
    emit,
    fork,
    publish,
    sleep,
    timeout,
    wait,
    wait_any,
)
from asyncflow.testing import VirtualClock, crash_test

machine = Machine[int, str]("typed")
loose = Machine("loose")
APPROVAL = Event("approval", bool)
VETO = Event("veto", bool)
NAMES = Event("names", list[str])


@machine.task
async def spell(number: int, *, upper: bool = False) -> str:
    return str(number)


@machine.task(retry=Retry(attempts=2), timeout=timedelta(seconds=1), raises=(KeyError, OSError))
def measure(text: str) -> int:
    return len(text)


@machine.state
def begin(number: int) -> bytes:
    return bytes(number)


@machine.state(needs=(begin, APPROVAL, "other", Machine.INPUT), when=lambda *_: True)
async def finish(data: bytes, approved: bool, other: str, number: int) -> str:
    return other


@dataclass
class Speller:
    upper: bool

    @machine.task
    async def spell(self, number: int) -> str:
        return str(number)

    @staticmethod
    @machine.task
    async def count(text: str) -> int:
        return len(text)


async def methods(speller: Speller) -> None:
    assert_type(await speller.spell(1), str)
    assert_type(await speller.spell.options(key="k")(1), str)
    assert_type(await Speller.spell(speller, 1), str)
    assert_type(await Speller.count("a"), int)
    await speller.spell("1")  # type: ignore[arg-type]


async def tasks() -> None:
    assert_type(await spell(1, upper=True), str)
    assert_type(await spell.options(key="k")(1), str)
    assert_type(await finish(b"", True, "", 0), str)
    await spell("1")  # type: ignore[arg-type]
    await spell()  # type: ignore[call-arg]
    await spell(1, lower=True)  # type: ignore[call-arg]
    await spell.options(key="k")("1")  # type: ignore[arg-type]
    spell(1)  # type: ignore[unused-coroutine]


async def plain_tasks() -> None:
    await assert_type(measure("a"), Coroutine[Any, Any, int])
    assert_type(await begin(1), bytes)
    await measure(1)  # type: ignore[arg-type]


def options() -> None:
    machine.task(retry=3)  # type: ignore[call-overload]
    machine.task(retries=Retry())  # type: ignore[call-overload]
    machine.task(transaction=nullcontext)
    machine.task(transaction=nullcontext())  # type: ignore[call-overload]
    machine.state(needs=(1,))  # type: ignore[arg-type]
    Retry(on=OSError, delay=timedelta(minutes=1))
    Retry(on=(OSError, KeyError))
    Retry(on=OSError())  # type: ignore[arg-type]
    Retry(on=lambda error: "busy" in str(error))
    Retry(attempts="3")  # type: ignore[arg-type]


@machine.task
async def scale(number: float, by: float) -> float:
    return number * by


@machine.task
async def either(value: int | str | None) -> None: ...


async def texts() -> AsyncIterator[str]:
    yield "a"


async def forks() -> None:
    assert_type(await fork(spell, [1, 2], limit=1), list[str])
    assert_type(await fork(measure, ["a"], return_exceptions=True), list[int | Exception])
    async for each in fork(spell, range(3)):
        assert_type(each, str)
    assert_type(await fork(partial(measure), ["a"]), list[int])
    fork(len, ["a"])  # type: ignore[call-overload]
    fork(spell, 3)  # type: ignore[call-overload]
    fork(spell, ["1"])  # type: ignore[arg-type]
    fork(measure, range(3), return_exceptions=True)  # type: ignore[arg-type]
    fork(spell, texts())  # type: ignore[arg-type]
    assert_type(await fork(measure, texts()), list[int])
    assert_type(await fork(scale, [1, 2], 0.5), list[float])
    assert_type(await fork(scale, range(2), 0.5), list[float])
    assert_type(await fork(either, [1, "a", None]), list[None])
    add_branch(spell, 1)
    add_branch(spell, "1")  # type: ignore[arg-type]
    add_branch(len, "a")  # type: ignore[arg-type]


async def events() -> None:
    assert_type(await wait(APPROVAL, VETO, timeout=1), bool)
    assert_type(await wait(NAMES), list[str])
    assert_type(await wait(APPROVAL, NAMES), bool | list[str])
    assert_type(await wait(APPROVAL, NAMES, Event("count", int)), bool | list[str] | int)
    assert_type(await wait("anything"), Any)
    await wait(APPROVAL, timeout="1h")  # type: ignore[call-overload]
    assert_type(await wait(add_state("more", spell, 1)), str)
    emit(APPROVAL, True)
    emit("anything", 1)
    emit(1)  # type: ignore[call-overload]
    emit(APPROVAL, "yes")  # type: ignore[misc]
    emit(APPROVAL)  # type: ignore[arg-type]
    emit(NAMES, [])
    emit(NAMES, [1])  # type: ignore[misc]
    emit(Event("untyped"))
    emit(Event("nothing", None))
    emit(Event("maybe", int | None), None)
    event, value = await wait_any(APPROVAL, NAMES, timeout=1)
    assert_type(event, Event[bool] | Event[list[str]])
    assert_type(value, bool | list[str])
    assert_type(await wait_any(APPROVAL, "anything"), tuple[Any, Any])
    assert_type(current().client, Client)
    async with timeout(1):
        await sleep("1h")  # type: ignore[arg-type]
    assert_type(current().attempt, int)


async def runs(runtime: Runtime, client: Client) -> None:
    assert_type(await runtime.run(machine, 1), str)
    assert_type(await client.start(machine, 1), Run[str])
    assert_type(await (await runtime.get("id", machine)).result(), str)
    assert_type(await runtime.run(loose, object()), Any)
    assert_type(await child(machine, 1), str)
    await runtime.run(machine, "1")  # type: ignore[misc]
    await child(machine, "1")  # type: ignore[misc]


async def signals(run: Run[str]) -> None:
    await run.signal(APPROVAL, True, key="k", delay=1)
    await run.signal(NAMES, [])
    await run.signal("anything", 1)
    await run.signal("anything", key="k")
    await run.signal(Event("untyped"), key="k")
    await run.signal(APPROVAL, "yes")  # type: ignore[misc]
    await run.signal(APPROVAL)  # type: ignore[arg-type]


async def talking(run: Run[str], client: Client) -> None:
    quote, ping = Request("quote", int, str), Request("ping", None, int)
    asked = await wait(quote)
    assert_type(asked, Asked[int, str])
    assert_type(asked.value, int)
    await asked.reply("one")
    await asked.reply(1)  # type: ignore[arg-type]
    publish(APPROVAL, True)
    publish(APPROVAL, "yes")  # type: ignore[misc]
    assert_type(await run.read(APPROVAL), bool)
    assert_type(await run.ask(quote, 1), str)
    assert_type(await run.ask(ping), int)
    await run.ask(quote, "1")  # type: ignore[misc]
    assert_type(await client.ask(machine, "id", quote, 1, input=1), str)
    assert_type(await client.signal(machine, "id", APPROVAL, True, input=1), Run[str])
    await client.ask(machine, "id", quote, "1")  # type: ignore[misc]
    await client.signal(machine, "id", APPROVAL, "yes")  # type: ignore[misc]
    await client.signal(machine, "id", APPROVAL, True, input="1")  # type: ignore[misc]


async def kit() -> None:
    Runtime(machine, loose, clock=VirtualClock(), overrides={spell: lambda number: "", measure: len})
    assert_type(await crash_test(machine, 1), str | None)
    await crash_test(machine, "1")  # type: ignore[misc]

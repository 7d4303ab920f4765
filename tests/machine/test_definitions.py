"""Definitions that cannot work are refused, by name, before any run starts."""

from __future__ import annotations

import socket
from dataclasses import dataclass

import pytest

from asyncflow import DefinitionError, Event, Machine, Runtime, UsageError, current, fork


async def number() -> int: ...
async def takes_number(n: int) -> int: ...
async def takes_text(text: str) -> int: ...
async def takes_two(a: int, b: int) -> int: ...
async def takes_socket(s: socket.socket) -> None: ...
async def unresolved(x: Nowhere) -> None: ...  # noqa: F821


def generator():
    yield


CASES = {
    "already has": lambda m: [m.state(number, name="bad"), m.task(number, name="bad")],
    "cycle": lambda m: [m.state(takes_number, name="bad", needs=("b",)), m.state(takes_number, name="b", needs="bad")],
    "does not fit": lambda m: m.state(takes_two, name="bad", needs=(m.state(number),)),
    "gives int": lambda m: m.state(takes_text, name="bad", needs=(m.state(number),)),
    "gives str": lambda m: m.state(takes_number, name="bad", needs=(Event("e", str),)),
    "socket": lambda m: [m.state(number), m.task(takes_socket, name="bad")],
    "Nowhere": lambda m: m.state(unresolved, name="bad"),
    "not one of its machine's states": lambda m: m.state(takes_number, name="bad", needs=(m.task(number),)),
    "may be skipped": lambda m: m.state(
        takes_two, name="bad", needs=(m.state(number, when=lambda: True), m.state(number, name="b"))
    ),
    "must take its arguments": lambda m: m.state(takes_number, name="bad", when=lambda: True),
    "generator": lambda m: m.state(generator, name="bad"),
    "must be a Retry": lambda m: m.state(number, name="bad", retry=3),
    "negative": lambda m: m.state(number, name="bad", timeout=-1),
    "no option 'retries'": lambda m: m.state(number, name="bad", retries=3),
    "needs a limit": lambda m: m.state(number, name="bad", per=str),
}


@pytest.mark.parametrize("message", CASES)
def test_a_bad_state_is_named(message):
    with pytest.raises(DefinitionError, match=message) as refused:
        CASES[message](m := Machine("m"))
        Runtime(m, store="memory://")
    assert "'bad'" in str(refused.value)


def test_bad_machines_are_refused():
    typed, twin = Machine[int, str]("m"), Machine("m")
    typed.state(takes_number), twin.state(number)
    for machines, message in (
        ([typed], "result type str"),
        ([typed, twin], "two machines"),
        ([Machine("m")], "no states"),
    ):
        with pytest.raises(DefinitionError, match=message):
            Runtime(*machines, store="memory://")


async def test_quoted_annotations_may_name_local_classes_and_tasks_may_be_shared():
    @dataclass
    class Local:
        n: int

    m, library = Machine("m"), Machine("library")

    @library.task
    async def bump(value: Local) -> Local:
        return Local(value.n + 1)

    @m.state
    async def main(value: Local) -> list[Local]:
        return await fork(bump, [await bump(value)])

    async with Runtime(m, library, store="memory://") as runtime:
        assert await runtime.run(m, Local(1)) == [Local(3)]


def test_in_state_functions_say_so_outside_a_state():
    with pytest.raises(UsageError, match="inside a running state"):
        current()

"""Tasks with other decorators, beneath the machine's or above it."""

import asyncio
import functools
import socket
import threading
from datetime import date

import pytest

from asyncflow import DefinitionError, Machine, RunFailed, Runtime, fork

DAY = date(2030, 1, 2)


def leading(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return await fn("link", *args, **kwargs)

    return wrapper


def by_keyword(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, link="link", **kwargs)

    return wrapper


def by_item(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        kwargs["link"] = "link"
        return await fn(*args, **kwargs)

    return wrapper


def by_own_parameters(fn):
    @functools.wraps(fn)
    async def wrapper(day):
        return await functools.partial(fn, "link")(day)

    return wrapper


def renaming(fn):
    @functools.wraps(fn)
    async def wrapper(value):
        return await fn(value, "link")

    return wrapper


def passing(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


async def link_first(link: socket.socket, day: date) -> str:
    return f"{link} {day.year}"


async def link_last(day: date, link: "Unimported") -> str:  # noqa: F821
    return f"{link} {day.year}"


@pytest.mark.parametrize(
    "fn",
    [
        leading(link_first),
        passing(leading(passing(link_first))),
        by_own_parameters(link_first),
        by_keyword(link_last),
        by_item(link_last),
        renaming(link_last),
    ],
)
async def test_what_a_decorator_supplies_is_neither_passed_nor_stored(start, fn):
    m = Machine("m")
    supplied = m.state(fn)

    @m.state(needs=supplied)
    async def more(first: str) -> list[str]:
        return [first, await supplied(DAY), *await fork(supplied, [DAY])]

    assert await (await start(m)).run(m, DAY) == ["link 2030"] * 3


async def test_an_argument_that_a_wrapper_only_handles_is_still_the_callers(start):
    m = Machine("m")

    def defaulting(fn):
        @functools.wraps(fn)
        async def wrapper(day, **kwargs):
            later = day.replace(year=day.year + 1)
            by = kwargs.pop("by", 0)
            return await fn(later, by=by, **kwargs)

        return wrapper

    @m.task
    @defaulting
    async def year(day: date, by: int) -> int:
        return day.year + by

    @m.state
    async def begin() -> int:
        return await year(DAY, by=5)

    assert await (await start(m)).run(m) == 2036


async def test_a_decorator_that_cannot_be_read_is_named_as_the_cause(start):
    def obscure(fn):
        @functools.wraps(fn)
        async def wrapper(*args):
            return await fn(*("link", *args))

        return wrapper

    (m := Machine("m")).state(obscure(link_first))
    with pytest.raises(DefinitionError, match=r"'link'.*its decorator supplies"):
        Runtime(m, store="memory://")

    m = Machine("m")
    task = m.task(obscure(lambda link, n: n), name="task")

    @m.state
    async def begin() -> int:
        return await task(1)

    with pytest.raises(RunFailed, match=r"UsageError.*its decorator supplies"):
        await (await start(m)).run(m)


def finish(work):
    return asyncio.run(work)


def blocking(fn):
    @functools.wraps(fn)
    def wrapper():
        return asyncio.run(fn())

    return wrapper


def blocking_in_a_helper(fn):
    return functools.wraps(fn)(lambda: finish(fn()))


@pytest.mark.parametrize("decorator", [blocking, blocking_in_a_helper, passing])
async def test_a_plain_wrapper_is_on_a_thread_only_if_it_blocks(start, decorator):
    m = Machine("m")

    @m.state
    @decorator
    async def is_on_the_loop() -> bool:
        return threading.current_thread() is threading.main_thread()

    assert await (await start(m)).run(m) is await is_on_the_loop() is (decorator is passing)


def test_a_decorator_above_a_state_is_refused():
    def define():
        m = Machine("m")

        @passing
        @m.state(
            timeout=1,
        )
        async def pay() -> None: ...

        return m, pay

    m, pay = define()
    with pytest.raises(DefinitionError, match=r"'pay'.*above.*put it beneath"):
        Runtime(m, store="memory://")
    with pytest.raises(DefinitionError, match=r"wrapper of state 'pay'.*beneath"):
        m.state(lambda _: None, name="after", needs=pay)


async def test_a_decorator_above_may_note_a_state_or_wrap_a_task_that_is_called(start):
    m, noted = Machine("m"), []

    def note(state):
        noted.append(state)
        return state

    @passing
    @m.task
    async def double(n: int) -> int:
        return 2 * n

    @note
    @m.state
    async def begin(forks: bool) -> int:
        return sum(await fork(double, [2])) if forks else await double(2)

    runtime = await start(m)
    assert await runtime.run(m, False) == 4
    with pytest.raises(RunFailed, match=r"wrapper of task 'double'.*beneath"):
        await runtime.run(m, True)

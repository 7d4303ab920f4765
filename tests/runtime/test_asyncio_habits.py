"""Ordinary asyncio and Python inside states, which must mean the same on every rerun."""

import asyncio
import contextvars
import functools
import socket
import time

import pydantic
import pytest

from asyncflow import (
    Retry,
    RunFailed,
    Runtime,
    UsageError,
    current,
    fork,
    sleep,
    timeout,
    wait,
)
from asyncflow.testing import VirtualClock


@pytest.fixture
def echo(m):
    @m.task
    async def echo(n: int, delay: float = 0) -> int:
        await asyncio.sleep(delay)
        return n

    return echo


async def test_a_timeout_waits_for_a_rerun_to_get_as_far_as_before(start, m, echo, park_after):
    @m.state
    async def main() -> list[int]:
        got = []
        try:
            async with timeout(0.4):
                got.append(await echo(1))
                await asyncio.sleep(0.01)
                await echo(2, 60)
        except TimeoutError:
            got.append(await echo(3))
        await sleep(0.01)
        return got

    assert await (await start(m, park_after=park_after)).run(m) == [1, 3]


@pytest.mark.parametrize("stuck_in", ["the body", "the fork"])
async def test_a_loop_that_timed_out_takes_the_same_results_on_a_rerun(start, m, stuck_in):
    seen = []

    @m.task
    async def item(n: int) -> int:
        await asyncio.sleep(60 if n > 1 and stuck_in == "the fork" else 0)
        return n

    @m.state
    async def main() -> None:
        seen.append(got := [])
        with pytest.raises(TimeoutError):
            async with timeout(0.4):
                async for n in fork(item, range(6)):
                    await asyncio.sleep(60 if n > 1 else 0.01)
                    got.append(n)
        await sleep(0.01)

    await (await start(m, park_after=0)).run(m)
    assert seen == [[0, 1], [0, 1]]


async def test_a_break_cancels_the_rest_even_if_the_run_parks_next(start, m):
    log = []

    @m.task
    async def later(hours: int) -> int:
        await sleep(3600 * hours)
        log.append(hours)
        return hours

    @m.state
    async def main() -> None:
        async for hours in fork(later, range(4)):
            if hours == 1:
                break
        await sleep(86400)

    await (await start(m, clock=VirtualClock())).run(m)
    assert log == [0, 1]


async def test_one_fork_can_feed_another(start, m, echo, park_after):
    @m.state
    async def main() -> list[int]:
        results = await fork(echo, fork(echo, range(3)))
        await sleep(0.01)
        return sorted(results)

    assert await (await start(m, park_after=park_after)).run(m) == [0, 1, 2]


async def test_a_lock_held_across_a_call_does_not_deadlock(start, m, echo):
    lock = asyncio.Lock()

    @m.task
    async def locked(n: int) -> int:
        async with lock:
            return await echo(n)

    @m.state
    async def main() -> list[int]:
        return await fork(locked, range(5))

    assert await (await start(m, concurrency=2)).run(m) == list(range(5))


@pytest.mark.parametrize("blocked_for", [0, 0.11], ids=["ahead", "passed but not fired"])
async def test_an_asyncio_timeout_keeps_its_run_in_memory(start, m, blocked_for):
    @m.state
    async def main() -> str:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.1):
                time.sleep(blocked_for)
                await wait("never")
        return "timed out"

    assert await (await start(m, park_after=0)).run(m) == "timed out"


async def test_work_beside_a_background_wait_still_times_out(start, m):
    @m.state(timeout=0.1)
    async def main() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(wait("never"))
            await asyncio.sleep(60)

    with pytest.raises(RunFailed, match="TimeoutError"):
        await (await start(m)).run(m)


async def test_a_timed_out_thread_still_counts_against_its_limit(start, m):
    active, most = [], []

    @m.task(limit=1, timeout=0.02, per=lambda group, n: group)
    def slow(group: str, n: int) -> None:
        active.append(n)
        most.append(len(active))
        time.sleep(0.08)
        active.remove(n)

    @m.state
    async def main() -> None:
        await asyncio.gather(*[slow(n=n, group="g") for n in range(3)], return_exceptions=True)

    await (await start(m)).run(m)
    assert most == [1, 1, 1]


async def test_a_listed_exception_that_cannot_be_stored_whole_keeps_its_kind_and_message(start, m):
    class Refused(Exception):
        def __init__(self, message, *, connection):
            super().__init__(message)
            self.connection = connection

    @m.task(raises=(ValueError, Refused))
    async def fail(validate: bool) -> None:
        if validate:
            pydantic.TypeAdapter(int).validate_python("x")
        raise Refused("503", connection=object())

    @m.state
    async def main() -> None:
        with pytest.raises(ValueError, match="valid integer"):
            await fail(True)
        with pytest.raises(Refused, match="503"):
            await fail(False)

    await (await start(m)).run(m)


async def test_partials_and_variable_arguments(start, m):
    async def connected(*args: int, client: socket.socket, **kwargs: str) -> str:
        return f"{client} {args} {kwargs}"

    task = m.task(functools.partial(connected, client="client"), name="connected")

    @m.state
    async def main() -> str:
        return await task(1, args="text")

    assert await (await start(m)).run(m) == "client (1,) {'args': 'text'}"


async def test_each_attempt_starts_from_the_same_context(start, m):
    variable = contextvars.ContextVar("variable", default="clean")

    @m.state(retry=Retry(delay=0))
    async def main() -> str:
        found = variable.get()
        variable.set("dirty")
        assert current().attempt == 2
        return found

    assert await (await start(m)).run(m) == "clean"


async def test_a_machine_that_nobody_could_execute_is_refused(m):
    async with Runtime(store="memory://") as runtime:
        with pytest.raises(UsageError, match="does not host 'm'"):
            await runtime.run("m")


async def test_a_state_that_raises_generator_exit_fails(start, m):
    @m.state
    async def main() -> None:
        raise GeneratorExit

    with pytest.raises(RunFailed, match="GeneratorExit"):
        await (await start(m)).run(m)

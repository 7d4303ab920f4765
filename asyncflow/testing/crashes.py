"""`crash_test`: a run must end the same way wherever its process dies."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from asyncflow.client.client import Client
from asyncflow.client.run import Run
from asyncflow.errors import RunCancelled, RunFailed
from asyncflow.machine.machine import Machine
from asyncflow.runtime.runtime import Runtime
from asyncflow.stores.memory import Memory, MemoryStore
from asyncflow.stores.protocol import Operation, Poll, Work
from asyncflow.testing.clock import VirtualClock

In = TypeVar("In")
Out = TypeVar("Out")

_ID = "crash-test"


class _Mortal(MemoryStore):
    """Takes a number of commits. The process dies in the next: it does not land, and nothing later does."""

    def __init__(self, memory: Memory, commits: float) -> None:
        super().__init__(memory)
        self._commits = commits
        self.died = asyncio.Event()

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        self._commits -= 1
        if self._commits >= 0:
            return await super().commit(operations, now)
        self.died.set()
        return [False] * len(operations)

    async def poll(self, poll: Poll) -> Work:
        return Work([], [], False, None) if self.died.is_set() else await super().poll(poll)


@attrs.frozen
class _Ending:
    kind: str
    detail: Any

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail!r}"


async def _ending(run: Run[Any], drive: Callable[[Run[Any]], Awaitable[object]] | None, clock: VirtualClock) -> _Ending:
    if drive is not None:
        await drive(run)
    async with clock.skipping():
        stuck = 0
        while (now := await run.describe()).status in ("running", "waiting"):
            await clock.settle(1.0)
            stuck = stuck + 1 if now.status == "waiting" and clock.next_timer() is None else 0
            if stuck == 3:
                return _Ending("waiting for ever", now.reason)
    if now.status == "blocked":
        return _Ending("blocked", now.reason)
    try:
        return _Ending("completed", await run.result())
    except RunFailed as error:
        return _Ending("failed", (error.failure.state, error.failure.type, error.failure.message))
    except RunCancelled:
        return _Ending("cancelled", None)


async def crash_test(
    machine: Machine[In, Out],
    input: In | None = None,
    *,
    machines: Iterable[Machine[Any, Any]] = (),
    drive: Callable[[Run[Out]], Awaitable[object]] | None = None,
    **options: Any,
) -> Out | None:
    """Run the machine undisturbed, and then once for each of its commits with a crash at that commit.

    Raises `AssertionError` unless all end alike. Gives the result, or None if they all fail or are cancelled.
    `machines` are hosted too, for child runs. `drive(run)` plays the outside world, by sending signals for
    example, and is not disturbed by the crash. Other options go to `Runtime`. Time is virtual.
    """
    hosted, start = (machine, *machines), VirtualClock().now()

    def runtime(store: MemoryStore, clock: VirtualClock) -> Runtime:
        return Runtime(*hosted, **{**options, "store": store, "clock": clock, "grace": 0})

    async def attempt(commits: float) -> tuple[_Ending, bool]:
        memory, clock = Memory(), VirtualClock(start)
        mortal, recovered = _Mortal(memory, commits), asyncio.Event()

        async def between_lives() -> None:
            if mortal.died.is_set():
                await recovered.wait()

        async def work() -> None:
            async with runtime(mortal, clock):
                await mortal.died.wait()
            async with runtime(MemoryStore(memory), clock) as second:
                recovered.set()
                await second.serve()

        async with Client(MemoryStore(memory), converter=options.get("converter"), clock=clock) as client:
            run = await client.start(machine, input, _ID)
            with clock.driving(between_lives):
                async with asyncio.TaskGroup() as group:
                    worker = group.create_task(work())
                    ending = await _ending(run, drive, clock)
                    worker.cancel()
        return ending, mortal.died.is_set()

    runtime(MemoryStore(), VirtualClock())  # so that a bad definition is raised as itself
    expected, _ = await attempt(math.inf)
    if expected.kind in ("blocked", "waiting for ever"):
        raise AssertionError(f"even with no crash, the run of {machine.name!r} ended {expected}")
    for commits in itertools.count():
        ending, crashed = await attempt(commits)
        if ending != expected:
            when = f"after a crash at commit {commits + 1}" if crashed else "when run again"
            raise AssertionError(f"the run of {machine.name!r} ended {expected}, but {when} it ended {ending}")
        if not crashed:
            break
    return expected.detail if expected.kind == "completed" else None

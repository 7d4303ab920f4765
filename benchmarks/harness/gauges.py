"""What a measuring process uses to drive work, time it and check it."""

import asyncio
import re
import resource
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

T = TypeVar("T")

IN_FLIGHT = 100


class WrongResult(Exception):
    pass


def check(got: object, expected: object, what: str = "the result") -> None:
    if got != expected:
        raise WrongResult(f"{what} was {got!r:.200}, not {expected!r:.200}")


def sum_below(count: int) -> int:
    return count * (count - 1) // 2


def peak_megabytes() -> float:
    """The most that this process has had resident."""
    status = Path("/proc/self/status")
    # On Linux, getrusage would count what the parent had before the exec.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class Timing(NamedTuple):
    seconds: float
    megabytes: float


class Stopwatch:
    timing: Timing

    def __enter__(self) -> Self:
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.timing = Timing(time.perf_counter() - self._began, peak_megabytes())


class Tally:
    """Counts calls from inside tasks, so that a benchmark can wait for them without polling the store."""

    def __init__(self) -> None:
        self.count = 0
        self._target = 0
        self._reached = asyncio.Event()

    def add(self) -> None:
        self.count += 1
        if self.count == self._target:
            self._reached.set()

    async def reach(self, target: int) -> None:
        if self.count < target:
            self._target = target
            self._reached.clear()
            await self._reached.wait()


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[Any]], in_flight: int = IN_FLIGHT) -> None:
    remaining = iter(items)

    async def caller() -> None:
        for item in remaining:
            await act(item)

    await asyncio.gather(*[caller() for _ in range(in_flight)])

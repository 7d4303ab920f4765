"""A clock that stands still, and jumps."""

import asyncio
import contextlib
import contextvars
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import datetime
from heapq import heappop, heappush

from asyncflow.clock import Alarm, Clock, Duration, moment, seconds

_PATIENCE = 1.0
"""Real seconds that `advance` waits for running states before it moves time past them."""


class _Alarm:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock(Clock):
    """Time passes only in `advance`, or by itself while a caller awaits a result and nothing is running.

    It governs durable time: sleeps, deadlines, delays and the pauses between retries. A task's own
    `timeout` stays in real time, so real I/O never trips it early.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._now = float(int(time.time())) if start is None else moment(start, 0.0, "start")
        self._alarms: list[tuple[float, int, _Alarm]] = []
        self._order = itertools.count()
        self._runtimes: list[Callable[[], Awaitable[None]]] = []
        self._skippers = 0
        self._skipper: asyncio.Task[None] | None = None

    def time(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], None]) -> Alarm:
        if when <= self._now:
            return asyncio.get_running_loop().call_soon(callback)
        heappush(self._alarms, (when, next(self._order), alarm := _Alarm(callback)))
        return alarm

    @contextlib.contextmanager
    def driving(self, settled: Callable[[], Awaitable[None]]) -> Iterator[None]:
        self._runtimes.append(settled)
        try:
            yield
        finally:
            self._runtimes.remove(settled)

    async def advance(self, duration: Duration) -> None:
        """Move time on, stopping at each timer on the way until what it sets off has come to rest."""
        target, patience = self._now + seconds(duration, "the time to advance by"), _PATIENCE
        while True:
            if not await self.settle(patience):
                patience = 0.05
            if self._now >= target:
                return
            self._jump(min(self.next_timer() or target, target))

    @contextlib.asynccontextmanager
    async def skipping(self) -> AsyncIterator[None]:
        self._skippers += 1
        if self._skipper is None:
            self._skipper = asyncio.create_task(self._skip(), context=contextvars.Context())
        try:
            yield
        finally:
            self._skippers -= 1
            if not self._skippers and (skipper := self._skipper):
                self._skipper = None
                skipper.cancel()
                await asyncio.wait([skipper])

    async def _skip(self) -> None:
        busy_since = None
        while True:
            began = time.monotonic()
            settled, due = await self.settle(0.1), self.next_timer()
            busy_since = None if settled else busy_since or began
            # While something runs, a timer is reached no sooner than real time would reach it.
            if due is not None and (busy_since is None or time.monotonic() - busy_since >= due - self._now):
                self._jump(due)
                busy_since = None
            elif settled:
                await asyncio.sleep(0.005)

    async def settle(self, patience: float) -> bool:
        """Wait until no runtime on this clock has anything running. False if `patience` real seconds pass first."""
        try:
            async with asyncio.timeout(patience):
                # One runtime may have made work for another that had already settled.
                for settled in self._runtimes * len(self._runtimes):
                    await settled()
                for _ in range(5):  # for a caller that has just been given its result
                    await asyncio.sleep(0)
        except TimeoutError:
            return False
        return True

    def next_timer(self) -> float | None:
        while self._alarms and self._alarms[0][2].callback is None:
            heappop(self._alarms)
        return self._alarms[0][0] if self._alarms else None

    def _jump(self, to: float) -> None:
        self._now = max(self._now, to)
        while (due := self.next_timer()) is not None and due <= self._now:
            if callback := heappop(self._alarms)[2].callback:
                callback()

"""A clock that stands still, and jumps.

- It jumps to one timer at a time, and only once every runtime on it has come to rest.
- Work that does not come to rest may be real I/O under a durable timeout. A caller that awaits a result
  gives it as long as real time would, and `advance` gives it its `patience`.
"""

import asyncio
import contextlib
import contextvars
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import datetime
from heapq import heappop, heappush

from asyncflow.clock import Alarm, Clock, Duration, moment, seconds

Settled = Callable[[], Awaitable[int]]

_GLANCE = 0.1
"""Real seconds between looks at runtimes that stay busy."""
_TURNS = 5
"""Turns of the loop in which a caller hears of its result."""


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
        if not isinstance(start, datetime | None):
            raise TypeError(f"start must be a datetime with a time zone, not {start!r}")
        self._now = float(int(time.time())) if start is None else moment(start, 0.0, "start")
        self._alarms: list[tuple[float, int, _Alarm]] = []
        self._order = itertools.count()
        self._runtimes: list[Settled] = []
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
    def driving(self, settled: Settled) -> Iterator[None]:
        self._runtimes.append(settled)
        try:
            yield
        finally:
            self._runtimes.remove(settled)

    async def advance(self, duration: Duration, *, patience: Duration = 5.0) -> None:
        """Move time on, stopping at each timer on the way until what it sets off has come to rest.

        A state that is still running after `patience` real seconds is taken to hang, and time moves past it.
        """
        target = moment(seconds(duration, "the time to advance by"), self._now, "the time to advance by")
        patience, settled = max(seconds(patience, "patience"), _GLANCE), True
        while True:
            settled = await self.settle(patience if settled else _GLANCE)
            if self._now >= target:
                return
            due = self.next_timer()
            self._jump(target if due is None else min(due, target))

    @contextlib.asynccontextmanager
    async def skipping(self) -> AsyncIterator[None]:
        self._skippers += 1
        if self._skipper is None:
            self._skipper = asyncio.create_task(self._skip(), name="asyncflow-skip", context=contextvars.Context())
        try:
            yield
        finally:
            self._skippers -= 1
            if not self._skippers and (skipper := self._skipper):
                self._skipper = None
                skipper.cancel()
                await asyncio.wait([skipper])

    async def _skip(self) -> None:
        watched, since, origin = None, 0.0, self._now
        while True:
            settled, due = await self.settle(_GLANCE), self.next_timer()
            if settled:
                if due is None:
                    await asyncio.sleep(0.005)
                else:
                    self._jump(due)
                watched, origin = None, self._now
            elif due != watched:
                watched, since = due, time.monotonic()
            elif due is not None and time.monotonic() - since >= due - origin:
                # A timer that was set just before this jump has not had that time, so the next wait includes it.
                origin = self._now
                self._jump(due)

    async def settle(self, patience: float) -> bool:
        """Wait until no runtime on this clock has anything running. False if `patience` real seconds pass first."""
        try:
            async with asyncio.timeout(patience):
                # A commit of one runtime may make work for another, so all must sit out a round with none.
                before, marks = None, dict[Settled, int]()
                while before != marks:
                    for _ in range(_TURNS):
                        await asyncio.sleep(0)
                    before, marks = marks, {settled: await settled() for settled in list(self._runtimes)}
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

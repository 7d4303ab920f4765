"""An attempt's `timeout`, which leaves out the time that it spends queueing or awaiting durable calls."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncflow.runtime.attempt import Attempt


class TimeLimit:
    def __init__(self, attempt: Attempt, seconds: float) -> None:
        self._attempt, self._loop = attempt, attempt.run.host.loop
        self._seconds = self._left = seconds
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._sampling = self.expired = False

    def go(self) -> None:
        if self._timer is None and not self.expired:
            self._deadline = self._loop.time() + self._left
            self._timer = self._loop.call_later(max(self._left, 0), self._expire)

    def halt(self) -> None:
        if self._timer is not None:
            self._left = self._deadline - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def watch(self) -> None:
        """A helper task awaits a call. The time that the state works beside it counts, and is found by looking."""
        if not self._sampling:
            self._sample(0.0)

    def _sample(self, elapsed: float) -> None:
        attempt, self._sampling = self._attempt, False
        if attempt.calls is None or attempt.closed or self.expired or not attempt.awaiting:
            return
        if elapsed and attempt.calls.is_working(attempt.task):
            self._left -= elapsed
            if self._left <= 0:
                return self._expire()
        interval, self._sampling = min(0.1, self._seconds / 10), True
        self._loop.call_later(interval, self._sample, interval)

    def _expire(self) -> None:
        self.expired, self._timer = True, None
        assert self._attempt.task is not None
        self._attempt.task.cancel()

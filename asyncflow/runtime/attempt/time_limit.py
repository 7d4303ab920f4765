"""An attempt's `timeout`, which leaves out the time that it spends queueing or awaiting durable calls."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any


class TimeLimit:
    expired = False
    _deadline = 0.0
    _timer: asyncio.TimerHandle | None = None
    _sampler: asyncio.TimerHandle | None = None

    def __init__(self, task: asyncio.Task[Any], seconds: float, is_working: Callable[[], bool]) -> None:
        self._task, self._loop, self._is_working = task, task.get_loop(), is_working
        self._seconds = self._left = seconds

    def go(self) -> None:
        if self._timer is None and not self.expired:
            self.stop_sampling()
            self._deadline = self._loop.time() + self._left
            self._timer = self._loop.call_later(max(self._left, 0), self._expire, context=Context())

    def halt(self) -> None:
        if self._timer is not None:
            self._left = self._deadline - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def sample_if_helper(self) -> None:
        """If it is a helper task that awaits a call, the time that the state works beside it counts."""
        if asyncio.current_task(self._loop) is not self._task:
            self._sample()

    def _sample(self) -> None:
        if self._sampler is None and not self.expired:
            interval = min(0.1, self._seconds / 10)
            self._sampler = self._loop.call_later(interval, self._look, interval, context=Context())

    def stop_sampling(self) -> None:
        if self._sampler is not None:
            self._sampler.cancel()
            self._sampler = None

    def _look(self, elapsed: float) -> None:
        self._sampler = None
        self._left -= elapsed * self._is_working()
        self._sample() if self._left > 0 else self._expire()

    def _expire(self) -> None:
        self.expired, self._timer = True, None
        self._task.cancel()

"""An attempt's `timeout`, which leaves out the time that it spends queueing or awaiting durable calls.

A timer of the loop's is dear, and most clocks stop again in the turn that started them. So one gets its timer only if
it is still going on the next turn.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any


class TimeLimits:
    """A worker's clocks that are going, and have no timer yet."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.neutral = loop, Context()
        self._unarmed: dict[TimeLimit, None] = {}
        self._will_arm = False

    def add(self, limit: "TimeLimit") -> None:
        self._unarmed[limit] = None
        if not self._will_arm:
            self._will_arm = True
            self.loop.call_soon(self._arm, context=self.neutral)

    def remove(self, limit: "TimeLimit") -> None:
        del self._unarmed[limit]

    def _arm(self) -> None:
        unarmed, self._unarmed, self._will_arm = self._unarmed, {}, False
        for limit in unarmed:
            limit.arm()


class TimeLimit:
    def __init__(
        self, limits: TimeLimits, task: asyncio.Task[Any], seconds: float, is_working: Callable[[], bool]
    ) -> None:
        self._limits, self._loop = limits, limits.loop
        self._task: asyncio.Task[Any] | None = task
        self._is_working: Callable[[], bool] | None = is_working
        self._seconds = self._left = seconds
        self.expired = False
        self._deadline: float | None = None
        """Set while the clock is going."""
        self._timer: asyncio.TimerHandle | None = None
        """For the deadline, or while the clock stands still, for the next sample."""

    def go(self) -> None:
        if self._deadline is None and self._is_working is not None:
            if self._timer is not None:
                self._cancel_timer()
            self._deadline = self._loop.time() + self._left
            self._limits.add(self)

    def arm(self) -> None:
        assert self._deadline is not None
        left = max(self._deadline - self._loop.time(), 0)
        self._timer = self._loop.call_later(left, self._expire, context=self._limits.neutral)

    def halt(self) -> None:
        if self._deadline is not None:
            self._left, self._deadline = self._deadline - self._loop.time(), None
            self._limits.remove(self) if self._timer is None else self._cancel_timer()

    def pause(self) -> None:
        """If it is a helper task that awaits a call, the time that the state works beside it counts."""
        self.halt()
        if asyncio.current_task(self._loop) is not self._task:
            self._sample()

    def stop(self) -> None:
        """For good. It lets go of its attempt, which would otherwise be left to the garbage collector."""
        self.halt()
        self._task = self._is_working = None
        if self._timer is not None:
            self._cancel_timer()

    def _cancel_timer(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        self._timer = None

    def _sample(self) -> None:
        if self._timer is None and self._is_working is not None:
            interval = min(0.1, self._seconds / 10)
            self._timer = self._loop.call_later(interval, self._look, interval, context=self._limits.neutral)

    def _look(self, elapsed: float) -> None:
        assert self._is_working is not None
        self._timer = None
        self._left -= elapsed * self._is_working()
        self._sample() if self._left > 0 else self._expire()

    def _expire(self) -> None:
        assert self._task is not None
        self.expired = True
        self._task.cancel()
        self.stop()

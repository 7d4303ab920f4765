"""`timeout`: `asyncio.timeout`, set off by a durable timer instead of the loop's.

A block that once ended in time has a timer that will never fire. Replaying it takes next to no time, unless its plain
awaits now hang, so only those are timed. If it goes further than the record, it gets a new timer.
"""

import asyncio
from datetime import datetime
from types import TracebackType
from typing import Any

from asyncflow.clock import Duration
from asyncflow.core import records as r
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.durable.waits import deadline_of, new_timer, open_wait
from asyncflow.runtime.replay import failures

_LOOK_SECONDS = 0.1
_SLACK_SECONDS = 1.0
"""What a replay may take beyond the block's length, since it must not go another way for being a little slower."""


class Timeout:
    _watch: asyncio.TimerHandle | None = None

    def __init__(self, scope: Scope, limit: Duration | datetime, key: str | None) -> None:
        calls = scope.open_calls()
        self._calls, self._run = calls, calls.run
        deadline = deadline_of(calls, limit, "timeout")
        self._timer = new_timer(calls, "timeout", key, deadline)
        self._length = self._timer.length = max(0.0, deadline - calls.run.services.clock.time())
        calls.promise(self._timer.path, None)

    async def __aenter__(self) -> None:
        calls = self._calls
        self._node = await open_wait(calls, self._timer)
        self._task = asyncio.current_task()
        self._timeout = await asyncio.timeout(None).__aenter__()
        self._inside, self._made_before = True, calls.keys.count
        self._expect()
        if self._node.abandoned:
            self._look_soon(0.0)
            if self._is_last():
                calls.watch_new_calls(self._go_further)

    def _expect(self) -> None:
        waiter = self._waiter = self._calls.expect(self._node)
        self._calls.order.as_deadline(waiter, self._length, self._task)
        waiter.future.add_done_callback(self._expire)

    def _expire(self, future: asyncio.Future[Any]) -> None:
        if self._inside and not future.cancelled():
            self._timeout.reschedule(0)

    def _is_last(self) -> bool:
        """Whether nothing on record follows from the block's having ended in time."""
        return self._calls.caller.node.last_call < self._node.abandoned and not self._calls.caller.node.cancelled

    def _look_soon(self, worked: float) -> None:
        self._watch = self._run.services.loop.call_later(_LOOK_SECONDS, self._look, worked)

    def _look(self, worked: float) -> None:
        if self._run.has_left:
            return
        worked += _LOOK_SECONDS * self._calls.is_working(self._task)
        if worked < self._length + _SLACK_SECONDS:
            self._look_soon(worked)
        else:
            self._run.spawn(self._overrun, worked)

    async def _overrun(self, worked: float) -> None:
        """A deadline that was given as a moment has passed by now, so the length is that of the first time."""
        length = (await self._run.recall(self._node.added, r.Waiting)).length or 0.0
        if not self._inside or self._watch is None:
            return
        if length > self._length:
            self._length = length
            self._look_soon(worked)
        elif self._is_last():
            self._set_anew(self._run.services.clock.time())
        else:
            self._timeout.reschedule(0)

    def _go_further(self) -> None:
        if asyncio.current_task() is self._task or not self._calls.is_working(self._task):
            self._set_anew(self._timer.deadline)

    def _set_anew(self, deadline: float | None) -> None:
        run = self._run
        self._stop_watching()
        self._calls.order.forget(self._waiter)
        run.record(r.Reopened(self._node.path))
        run.record(r.Waiting(self._node.path, (), deadline, False, True, self._length))
        if not run.has_left:
            self._node = run.state.nodes[self._node.path]
            run.arm(self._node)
            self._expect()

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None
            self._calls.unwatch_new_calls(self._go_further)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        calls, node = self._calls, self._node
        self._inside = False
        self._stop_watching()
        calls.order.forget(self._waiter)
        if not self._timeout.expired():
            calls.abandon(node)
            if kind is None and calls.keys.count > self._made_before:
                calls.ended_in_time(node.path)
        try:
            await self._timeout.__aexit__(kind, error, trace)
        except TimeoutError as expired:
            failures.mark(expired, failures.FailedCall(node.path, node.parent, calls.keys.count, own=True))
            raise

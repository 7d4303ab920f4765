"""`timeout`: `asyncio.timeout`, set off by a durable timer instead of the loop's.

A block that once ended in time has a timer that will never fire. Replaying it takes next to no time, unless its plain
awaits now hang, so only those are timed. If it goes further than the record, it gets a new timer.
"""

from __future__ import annotations

import asyncio
from datetime import datetime
from types import TracebackType
from typing import Any

from asyncflow.clock import Duration
from asyncflow.core import records as r
from asyncflow.runtime import failures
from asyncflow.runtime.calls import Calls
from asyncflow.runtime.waits import deadline_of, new_timer, open_wait

_LOOK_SECONDS = 0.1
_SLACK_SECONDS = 1.0
"""What a replay may take beyond the block's length, since it must not go another way for being a little slower."""


class Timeout:
    _watch: asyncio.TimerHandle | None = None

    def __init__(self, calls: Calls, limit: Duration | datetime, key: str | None) -> None:
        self._calls, self._run = calls, calls.run
        deadline = deadline_of(calls, limit, "timeout")
        self._timer = new_timer(calls, "timeout", key, deadline)
        self._length = self._timer.length = max(0.0, deadline - calls.run.host.clock.time())
        calls.promise(self._timer.path, None)

    async def __aenter__(self) -> None:
        calls = self._calls
        self._node = await open_wait(calls, self._timer)
        self._task = asyncio.current_task()
        self._timeout = await asyncio.timeout(None).__aenter__()
        self._inside, self._made_before = True, calls.made
        self._expect()
        if self._node.abandoned:
            self._look_soon(0.0)
            if self._is_last():
                calls.on_new_call.append(self._go_further)

    def _expect(self) -> None:
        waiter = self._waiter = self._calls.expect(self._node)
        waiter.patience = self._length
        waiter.task, waiter.interrupts = None, self._task  # nobody awaits it, so the state needs time to react
        waiter.added = 0  # a retry sets the timer anew, so calls in the block may be older than it is
        waiter.future.add_done_callback(self._expire)

    def _expire(self, future: asyncio.Future[Any]) -> None:
        if self._inside and not future.cancelled():
            self._timeout.reschedule(0)

    def _is_last(self) -> bool:
        """Whether nothing on record follows from the block's having ended in time."""
        return self._calls.scope.node.last_call < self._node.abandoned and not self._calls.scope.node.cancelled

    def _look_soon(self, worked: float) -> None:
        self._watch = self._run.host.loop.call_later(_LOOK_SECONDS, self._look, worked)

    def _look(self, worked: float) -> None:
        if self._run.fenced:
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
            self._set_anew(self._run.host.clock.time())
        else:
            self._timeout.reschedule(0)

    def _go_further(self) -> None:
        if asyncio.current_task() is self._task or not self._calls.is_working(self._task):
            self._set_anew(self._timer.deadline)

    def _set_anew(self, deadline: float | None) -> None:
        run = self._run
        self._stop_watching()
        self._calls.forget(self._waiter)
        run.write(r.Reopened(self._node.path))
        run.write(r.Waiting(self._node.path, (), deadline, False, True, self._length))
        if not run.fenced:
            self._node = run.state.nodes[self._node.path]
            run.arm(self._node)
            self._expect()

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None
            if self._go_further in self._calls.on_new_call:
                self._calls.on_new_call.remove(self._go_further)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        calls, node = self._calls, self._node
        self._inside = False
        self._stop_watching()
        calls.forget(self._waiter)
        if not self._timeout.expired():
            calls.abandon(node)
            if kind is None and calls.made > self._made_before:
                calls.in_time.append(node.path)
        try:
            await self._timeout.__aexit__(kind, error, trace)
        except TimeoutError as expired:
            failures.mark(expired, failures.Origin(node.path, node.parent, calls.made, own=True))
            raise

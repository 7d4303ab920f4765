"""`wait`, `sleep` and `timeout`. All three are one kind of node: events to wait for, and a deadline."""

from __future__ import annotations

import asyncio
from datetime import datetime
from types import TracebackType
from typing import Any

from asyncflow.clock import Duration, moment
from asyncflow.core import records as r
from asyncflow.core.names import show, storable
from asyncflow.core.state import WAIT, Node
from asyncflow.errors import EncodingError, WaitTimeout
from asyncflow.logs import log
from asyncflow.machine.context import Call
from asyncflow.machine.event import Event
from asyncflow.runtime import failures
from asyncflow.runtime.calls import Calls


def _deadline(calls: Calls, when: Duration | datetime, what: str) -> float:
    return moment(when, calls.run.host.clock.time(), what)


async def _open(calls: Calls, path: str, names: tuple[str, ...], deadline: float | None, fresh: bool) -> Node:
    run = calls.run
    node = await calls.enter(path, WAIT)
    if node is None:
        run.write(r.Waiting(path, names, deadline, fresh))
        run.arm(node := run.state.nodes[path])
        run.react()
    elif node.needs != names:
        raise run.mismatch(path, f"it waited for {list(node.needs)} and now waits for {list(names)}")
    run.check_idle_soon()
    return node


def sleep(calls: Calls, until: Duration | datetime, key: str | None) -> Call:
    deadline = _deadline(calls, until, "the length of a sleep")
    path = calls.reserve("sleep", key)
    return calls.promise(path, _sleep(calls, path, deadline))


async def _sleep(calls: Calls, path: str, deadline: float) -> None:
    node = await _open(calls, path, (), deadline, False)
    await calls.outcome(node, calls.expect(node))


def wait(
    calls: Calls, events: list[Event[Any]], timeout: Duration | datetime | None, fresh: bool, key: str | None
) -> Call:
    deadline = None if timeout is None else _deadline(calls, timeout, "timeout")
    types = {event.name: calls.run.host.codec.form(event.type).annotation for event in events}
    path = calls.reserve(f"wait:{events[0].name}", key)
    return calls.promise(path, _wait(calls, path, types, deadline, bool(fresh)))


async def _wait(calls: Calls, path: str, types: dict[str, Any], deadline: float | None, fresh: bool) -> Any:
    run = calls.run
    node = await _open(calls, path, tuple(types), deadline, fresh)
    passed_before = 0 < node.settled < calls.scope.node.last_call
    while True:
        await calls.outcome(node, calls.expect(node))
        if node.got is None:
            timed_out = WaitTimeout(f"no {' or '.join(map(repr, types))} came in time for {show(path)!r}")
            raise failures.mark(timed_out, failures.Origin(path, calls.made))
        name, occurrence = node.got
        try:
            return run.plan.read(name, occurrence, types[name])
        except EncodingError as error:
            if passed_before:
                raise run.stale(path, error) from None
            if occurrence.source:
                raise EncodingError(f"event {name!r}, awaited by {calls.scope.state!r}: {error}") from None
            log.warning("run %r rejected a signal %r: %s", run.id, name, error)
            run.write(r.Rejected(name, storable(str(error)), path))
            run.arm(node)
            run.react()
            run.check_idle_soon()


class Timeout:
    """`asyncio.timeout`, set off by a durable timer instead of the loop's."""

    def __init__(self, calls: Calls, limit: Duration | datetime, key: str | None) -> None:
        self._calls = calls
        self._deadline = _deadline(calls, limit, "timeout")
        self._length = max(0.0, self._deadline - calls.run.host.clock.time())
        self._path = calls.reserve("timeout", key)
        calls.promise(self._path, None)

    async def __aenter__(self) -> None:
        self._node = await _open(self._calls, self._path, (), self._deadline, False)
        self._timeout = await asyncio.timeout(None).__aenter__()
        self._waiter = self._calls.expect(self._node)
        self._waiter.patience = self._length
        self._waiter.task = None  # nobody awaits it, so the state needs time to react
        self._waiter.added = 0  # a retry sets the timer anew, so calls in the block may be older than it is
        self._waiter.future.add_done_callback(self._expire)
        self._inside, self._made_before = True, self._calls.made

    def _expire(self, future: asyncio.Future[Any]) -> None:
        if self._inside and not future.cancelled():
            self._timeout.reschedule(0)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        calls = self._calls
        self._inside = False
        calls.forget(self._waiter)
        if not self._timeout.expired():
            calls.abandon(self._node)
            if kind is None and calls.made > self._made_before:
                calls.in_time.append(self._path)
        try:
            await self._timeout.__aexit__(kind, error, trace)
        except TimeoutError as expired:
            failures.mark(expired, failures.Origin(self._path, calls.made, own=True))
            raise

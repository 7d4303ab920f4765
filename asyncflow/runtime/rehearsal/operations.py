"""What a state awaits in a rehearsal: the usual things, except that its body stops after its last recorded call."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from asyncflow.machine.context import Call, ForkResults
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.durable.operations import Durable


async def _stop_if_last(scope: Scope) -> None:
    if not scope.open_calls().is_replaying():
        await asyncio.Event().wait()


async def _then_stop(scope: Scope, call: Call) -> Any:
    """The outcome is decoded first, as it too may no longer fit."""
    try:
        result = await call
    except Exception:
        await _stop_if_last(scope)
        raise
    await _stop_if_last(scope)
    return result


def _stopping(scope: Scope, call: Call) -> Call:
    wrapped = _then_stop(scope, call)
    return scope.open_calls().promise(str(id(wrapped)), wrapped)  # so that it is closed if it is never awaited


class _Results:
    def __init__(self, scope: Scope, results: ForkResults) -> None:
        self._scope, self._results = scope, results

    def gather(self) -> Call:
        return _then_stop(self._scope, self._results.gather())

    async def stream(self) -> AsyncIterator[Any]:
        async for result in self._results.stream():
            if self._scope.open_calls().is_replaying():
                yield result
        await _stop_if_last(self._scope)


class Rehearsed:
    _real = Durable()
    history, stand_in, revive = staticmethod(_real.history), staticmethod(_real.stand_in), staticmethod(_real.revive)

    def call(self, scope: Scope, *args: Any, **kwargs: Any) -> Call:
        return _stopping(scope, self._real.call(scope, *args, **kwargs))

    def sleep(self, scope: Scope, *args: Any, **kwargs: Any) -> Call:
        return _stopping(scope, self._real.sleep(scope, *args, **kwargs))

    def now(self, scope: Scope) -> Call:
        return _stopping(scope, self._real.now(scope))

    def wait(self, scope: Scope, *args: Any, **kwargs: Any) -> Call:
        return _stopping(scope, self._real.wait(scope, *args, **kwargs))

    def child(self, scope: Scope, *args: Any, **kwargs: Any) -> Call:
        return _stopping(scope, self._real.child(scope, *args, **kwargs))

    def fork(self, scope: Scope, *args: Any, **kwargs: Any) -> ForkResults:
        return _Results(scope, self._real.fork(scope, *args, **kwargs))

    @contextlib.asynccontextmanager
    async def timeout(self, scope: Scope, *args: Any, **kwargs: Any) -> AsyncIterator[None]:
        async with self._real.timeout(scope, *args, **kwargs):
            await _stop_if_last(scope)
            yield

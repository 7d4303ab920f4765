"""Running a task's function in a reactor: on a thread, in a process or on a cluster."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from asyncflow.errors import PoolError, UsageError
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.task import Task
from asyncflow.reactors.engine import Slot
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.shared.time_limits import TimeLimit


async def call_in(
    slot: Slot, time_limit: TimeLimit | None, scope: Scope, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    signature, run = scope.signature, scope.run
    fn = signature.fn if signature.pool is None else Portable(signature.task, scope)
    on_start = None
    if time_limit is not None:
        # An executor's queue and a worker's start-up are not the task's time.
        time_limit.halt()
        on_start = time_limit.go
    try:
        return await slot.call(functools.partial(fn, **kwargs) if kwargs else fn, *args, on_start=on_start)
    except asyncio.CancelledError:
        # A thread cannot be stopped. The next try at this work waits for it, and so does a cancel's clean-up.
        if not slot.settled.done() and not run.has_left and scope.node.cancelled:
            await asyncio.shield(slot.settled)
        elif not slot.settled.done():
            run.services.pools.linger(scope.idempotency_key, slot.settled)
        raise


@attrs.frozen
class RemoteContext:
    """What `current()` gives in another process."""

    run_id: str
    state: str
    attempt: int
    idempotency_key: str
    cancelled: bool = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(
            f"state {self.state!r} runs in another process, where it cannot use {name!r}; return the data instead"
        )


class Portable:
    """A task's function. Pickled, it is the task's importable name and what `current()` should say."""

    def __init__(self, task: Task[..., Any], attempt: Scope) -> None:
        self._task, self._attempt = task, attempt
        self.__name__ = self.__qualname__ = task.name
        self.__module__ = task.__module__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task.fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        fn, attempt = self._task.fn, self._attempt
        module, name = fn.__module__, getattr(fn, "__qualname__", "")
        context = RemoteContext(attempt.run_id, attempt.state, attempt.attempt, attempt.idempotency_key)
        if _look_up(sys.modules.get(module), name) is not self._task:
            if "<locals>" in name:
                raise PoolError(
                    f"{self._task.describe()} cannot be sent to a process; define it at the top level of a module"
                )
            return _Arrived, (fn, context)
        return _arrive, (module, name, context)


def _look_up(module: object, name: str) -> Any:
    """The task under a qualified name, beneath any decorators that are above it."""
    found: Any = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    return inspect.unwrap(found, stop=lambda each: isinstance(each, Task))


def _arrive(module: str, name: str, context: RemoteContext) -> _Arrived:
    task = _look_up(importlib.import_module(module), name)
    if not isinstance(task, Task):
        raise PoolError(f"the module {module!r} has no task {name!r} when another process imports it")
    return _Arrived(task.fn, context)


class _Arrived:
    def __init__(self, fn: Callable[..., Any], context: Any) -> None:
        self._fn, self._context = fn, context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        CONTEXT.set(self._context)
        result = self._fn(*args, **kwargs)
        return self._finish(result) if inspect.isawaitable(result) else result

    async def _finish(self, work: Awaitable[Any]) -> Any:
        CONTEXT.set(self._context)  # the worker may await it in another context
        return await work

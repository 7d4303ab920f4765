"""Running a task's function in a reactor: on a thread, in a process or on a cluster."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from asyncflow.errors import PoolError, UsageError
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.signature import Signature
from asyncflow.machine.task import Task
from asyncflow.reactors import ReactorPool, SimpleReactor
from asyncflow.reactors.engine import Slot

if TYPE_CHECKING:
    from asyncflow.runtime.attempt import Attempt

THREADS = 64


class OffLoop:
    """A runtime's pools, its own threads, and the threads that have outlived their attempts."""

    def __init__(self, pools: Mapping[str, ReactorPool[Any]]) -> None:
        self._pools = pools
        self.threads = ReactorPool.synchronous(SimpleReactor(THREADS))
        self._lingering: dict[str, asyncio.Future[None]] = {}

    def pool_for(self, signature: Signature) -> ReactorPool[Any]:
        if signature.pool is not None and signature.pool not in self._pools:
            raise PoolError(
                f"{signature.task.describe()} asks for the pool {signature.pool!r}, which this runtime lacks"
            )
        return self.threads if signature.pool is None else self._pools[signature.pool]

    def linger(self, attempt: Attempt, ended: asyncio.Future[None]) -> None:
        key = attempt.idempotency_key
        self._lingering[key] = ended
        ended.add_done_callback(lambda _: self._lingering.pop(key, None))

    def lingering(self, attempt: Attempt) -> asyncio.Future[None] | None:
        """The end of the thread of an earlier try at the same work."""
        return self._lingering.get(attempt.idempotency_key) if self._lingering else None


async def call_in(slot: Slot, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
    signature = attempt.signature
    fn = signature.fn if signature.pool is None else Portable(signature.task, attempt)
    on_start = None
    if attempt.time_limit is not None:
        # An executor's queue and a worker's start-up are not the task's time.
        attempt.time_limit.halt()
        on_start = attempt.time_limit.go
    try:
        return await slot.call(functools.partial(fn, **kwargs) if kwargs else fn, *args, on_start=on_start)
    except asyncio.CancelledError:
        # A thread cannot be stopped. The next try at this work waits for it, and so does a cancel's clean-up.
        if not slot.settled.done() and not attempt.run.fenced and attempt.node.cancelled:
            await asyncio.shield(slot.settled)
        elif not slot.settled.done():
            attempt.run.host.off_loop.linger(attempt, slot.settled)
        raise


@attrs.frozen
class Afar:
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

    def __init__(self, task: Task[..., Any], attempt: Attempt) -> None:
        self._task, self._attempt = task, attempt
        self.__name__ = self.__qualname__ = task.name
        self.__module__ = task.__module__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task.fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        fn, attempt = self._task.fn, self._attempt
        module, name = fn.__module__, getattr(fn, "__qualname__", "")
        afar = Afar(attempt.run_id, attempt.state, attempt.attempt, attempt.idempotency_key)
        if _look_up(sys.modules.get(module), name) is not self._task:
            if "<locals>" in name:
                raise PoolError(
                    f"{self._task.describe()} cannot be sent to a process; define it at the top level of a module"
                )
            return _Arrived, (fn, afar)
        return _arrive, (module, name, afar)


def _look_up(module: object, name: str) -> Any:
    """The task under a qualified name, beneath any decorators that are above it."""
    found: Any = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    return inspect.unwrap(found, stop=lambda each: isinstance(each, Task))


def _arrive(module: str, name: str, afar: Afar) -> _Arrived:
    task = _look_up(importlib.import_module(module), name)
    if not isinstance(task, Task):
        raise PoolError(f"the module {module!r} has no task {name!r} when another process imports it")
    return _Arrived(task.fn, afar)


class _Arrived:
    def __init__(self, fn: Callable[..., Any], afar: Any) -> None:
        self._fn, self._afar = fn, afar

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        CONTEXT.set(self._afar)
        result = self._fn(*args, **kwargs)
        return self._finish(result) if inspect.isawaitable(result) else result

    async def _finish(self, work: Awaitable[Any]) -> Any:
        CONTEXT.set(self._afar)  # the worker may await it in another context
        return await work

"""A function registered on a machine, with its policy."""

from __future__ import annotations

import asyncio
import functools
import inspect
import typing
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar

from asyncflow.checks import at_least_one
from asyncflow.clock import Duration, seconds
from asyncflow.core.names import check_name
from asyncflow.errors import DefinitionError
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.event import Event
from asyncflow.retry import ExceptionTypes, Retry, exception_types

if TYPE_CHECKING:
    from asyncflow.machine.machine import Machine

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class TaskOptions(TypedDict, total=False):
    name: str
    retry: Retry | None
    timeout: Duration | None
    raises: ExceptionTypes
    harmless: bool
    pool: str | None
    task_list: str | None
    limit: int | None
    rate: float | None
    per: Callable[..., object] | None


def is_async(fn: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn), type(fn).__call__)))


class Task(Generic[P, R]):
    """Inside a run, awaiting a task is a recorded step. Outside one, it just runs the function."""

    def __init__(
        self, machine: Machine[Any, Any], fn: Callable[P, Any], options: TaskOptions, scope: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.machine = machine
        self.fn = fn
        self._scope = scope
        name = options.get("name", getattr(fn, "__name__", None))
        try:
            if not callable(fn) or isinstance(fn, Task):
                raise TypeError(f"a task is made from a function, not from {fn!r}")
            if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
                raise TypeError("a generator cannot be a task, as it has no one result to record")
            if unknown := options.keys() - TaskOptions.__annotations__.keys():
                raise TypeError(f"there is no option {min(unknown)!r}")
            if name is None:
                raise TypeError(f"{fn!r} has no name of its own; pass name=")
            self.name = check_name(name, "its name")
            self.retry = options.get("retry")
            if not isinstance(self.retry, Retry | None):
                raise TypeError(f"retry must be a Retry, such as Retry(attempts=3), not {self.retry!r}")
            timeout = options.get("timeout")
            self.timeout = None if timeout is None else seconds(timeout, "timeout")
            if self.timeout == 0:
                raise ValueError("timeout must be more than zero")
            self.raises = exception_types(options.get("raises", ()), "raises")
            self.harmless = options.get("harmless", False)
            if not isinstance(self.harmless, bool):
                raise TypeError(f"harmless must be True or False, not {self.harmless!r}")
            pool = options.get("pool")
            self.pool = None if pool is None else check_name(pool, "pool")
            task_list = options.get("task_list")
            self.task_list = None if task_list is None else check_name(task_list, "task_list")
            self.limit, self.rate, self.per = options.get("limit"), options.get("rate"), options.get("per")
            self._check_limits()
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"task {name!r} of machine {machine.name!r}: {error}") from None

    def _check_limits(self) -> None:
        if self.limit is not None:
            at_least_one(self.limit, "limit")
        if self.rate is not None and not (type(self.rate) in (int, float) and self.rate > 0):
            raise ValueError(f"rate must be a number of starts a second, above zero, not {self.rate!r}")
        if self.per is not None and not (callable(self.per) and (self.limit or self.rate)):
            raise TypeError("per must be a function of the task's arguments, and needs a limit or a rate")

    def __repr__(self) -> str:
        return f"<task {self.name!r} of machine {self.machine.name!r}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        context = CONTEXT.get()
        if context is None:
            return self._run_plainly(args, kwargs)
        return context.call(self, args, kwargs, None)

    def options(self, *, key: str) -> Callable[P, Coroutine[Any, Any, R]]:
        """The task under a key of your choice, which identifies the call within its state."""

        def call(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
            context = CONTEXT.get()
            return self._run_plainly(args, kwargs) if context is None else context.call(self, args, kwargs, key)

        return call

    def _run_plainly(self, args: Any, kwargs: Any) -> Coroutine[Any, Any, Any]:
        if is_async(self.fn):
            return typing.cast(Coroutine[Any, Any, Any], self.fn(*args, **kwargs))
        return asyncio.to_thread(self.fn, *args, **kwargs)

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        """The function's annotations, resolved late so that they may name classes defined after it."""
        target: Any = self.fn
        while isinstance(target, functools.partial):
            target = target.func
        if not inspect.isroutine(target):
            target = type(target).__call__
        try:
            return typing.get_type_hints(target, localns=self._scope or None, include_extras=True)
        except Exception as error:
            raise DefinitionError(f"{self.describe()} has an annotation that cannot be resolved: {error}") from None

    def describe(self) -> str:
        kind = "state" if self.name in self.machine.states else "task"
        return f"{kind} {self.name!r} of machine {self.machine.name!r}"


Need = Task[..., Any] | Event[Any] | str


def as_event(need: Need) -> Event[Any]:
    if isinstance(need, Event):
        return need
    return Event(need.name if isinstance(need, Task) else need)


def as_needs(needs: Need | Iterable[Need]) -> tuple[Need, ...]:
    if isinstance(needs, set | frozenset):
        raise TypeError("needs must be in order, as their values arrive in that order; a set has none")
    return (needs,) if isinstance(needs, Task | Event | str) else tuple(needs)

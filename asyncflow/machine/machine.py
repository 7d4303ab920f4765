"""A named set of tasks, and the graph of states that each of its runs starts with."""

from __future__ import annotations

import sys
import typing
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, Protocol, Unpack, overload

import attrs

from asyncflow.core.names import INPUT, check_name
from asyncflow.errors import DefinitionError
from asyncflow.machine.event import Event
from asyncflow.machine.task import Need, Task, TaskOptions, as_event, as_needs

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    In = TypeVar("In", default=Any)
    Out = TypeVar("Out", default=Any)
else:
    In, Out = typing.TypeVar("In"), typing.TypeVar("Out")

P = ParamSpec("P")
R = typing.TypeVar("R")


class Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Task[P, R]: ...


@attrs.frozen
class Declaration:
    task: Task[..., Any]
    needs: tuple[Need, ...]
    when: Callable[..., object] | None


def _callers_locals() -> dict[str, Any]:
    """Quoted annotations may name classes that are local to the function in which a machine is built."""
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


class Machine(Generic[In, Out]):
    """`Machine[Input, Result](name)`; the type arguments are optional."""

    INPUT: ClassVar[Event[Any]] = Event(INPUT)

    def __init__(self, name: str, *, result: Need | None = None, task_list: str = "default") -> None:
        try:
            self.name = check_name(name, "its name")
            self.task_list = check_name(task_list, "task_list")
            self.result = None if result is None else as_event(result)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"machine {name!r}: {error}") from None
        self.tasks: dict[str, Task[..., Any]] = {}
        self.states: dict[str, Declaration] = {}

    def __repr__(self) -> str:
        return f"<machine {self.name!r}>"

    @property
    def type_arguments(self) -> tuple[Any, Any]:
        given = typing.get_args(getattr(self, "__orig_class__", None))
        return (given[0], given[1]) if given else (Any, Any)

    @overload
    def task(self, fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, fn: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Decorator: ...
    def task(self, fn: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Register a function that states may call, fork or add."""
        if fn is None:
            return lambda fn: self.task(fn, **options)
        task: Task[..., Any] = Task(self, fn, options, _callers_locals())
        if task.name in self.tasks or task.name == INPUT:
            raise DefinitionError(f"machine {self.name!r} already has a task or state named {task.name!r}")
        self.tasks[task.name] = task
        return task

    @overload
    def state(
        self,
        fn: Callable[P, Coroutine[Any, Any, R]],
        /,
        *,
        needs: Need | Iterable[Need] = (),
        when: Callable[..., object] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Task[P, R]: ...
    @overload
    def state(
        self,
        fn: Callable[P, R],
        /,
        *,
        needs: Need | Iterable[Need] = (),
        when: Callable[..., object] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Task[P, R]: ...
    @overload
    def state(
        self,
        /,
        *,
        needs: Need | Iterable[Need] = (),
        when: Callable[..., object] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Decorator: ...
    def state(
        self,
        fn: Callable[..., Any] | None = None,
        /,
        *,
        needs: Need | Iterable[Need] = (),
        when: Callable[..., object] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Register a task that fires once in every run, when each event in `needs` has settled."""
        if fn is None:
            return lambda fn: self.state(fn, needs=needs, when=when, **options)
        task = self.task(fn, **options)
        try:
            needs = as_needs(needs)
            for need in needs:
                as_event(need)
            if when is not None and (not callable(when) or isinstance(when, Task)):
                raise TypeError(f"when must be a plain function of the state's arguments, not {when!r}")
        except (TypeError, ValueError) as error:
            del self.tasks[task.name]
            raise DefinitionError(f"state {task.name!r} of machine {self.name!r}: {error}") from None
        self.states[task.name] = Declaration(task, needs, when)
        return task

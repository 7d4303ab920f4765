"""A named set of tasks, and the graph of states that each of its runs starts with."""

from __future__ import annotations

import sys
import typing
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, Protocol, Unpack, overload

import attrs

from asyncflow.core.names import INPUT, check_name
from asyncflow.errors import DefinitionError
from asyncflow.machine.event import Event
from asyncflow.machine.site import Site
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


class Watcher(Protocol):
    def redefined(self, machine: Machine[Any, Any]) -> None: ...


def _site_of(fn: Callable[..., Any]) -> Site:
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return Site(frame, fn)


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
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"<machine {self.name!r}>"

    def watch(self, watcher: Watcher) -> None:
        """Tell `watcher`, for as long as it lives, when a state or a limit is added or a task is replaced."""
        self._watchers.add(watcher)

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
        return self._register(Task(self, fn, options, _site_of(fn)), None)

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
        task: Task[..., Any] = Task(self, fn, options, _site_of(fn))
        try:
            if task.is_method:
                raise TypeError(
                    "a run has no instance to call a method on; "
                    "register the method of one instance, as in `machine.state(pricer.price)`"
                )
            needs = as_needs(needs)
            for need in needs:
                as_event(need)
            if when is not None and (not callable(when) or isinstance(when, Task)):
                raise TypeError(f"when must be a plain function of the state's arguments, not {when!r}")
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"state {task.name!r} of machine {self.name!r}: {error}") from None
        return self._register(task, Declaration(task, needs, when))

    def _register(self, task: Task[..., Any], state: Declaration | None) -> Task[..., Any]:
        earlier = self.tasks.get(task.name)
        if task.name == INPUT or (earlier is not None and not task.site.reruns(earlier.site)):
            raise DefinitionError(
                f"machine {self.name!r} already has a task or state named {task.name!r}; "
                "give this one another, with name="
            )
        if earlier is not None:
            earlier.become(task)
            task = earlier
        self.tasks[task.name] = task
        if state is None:
            self.states.pop(task.name, None)
        else:
            self.states[task.name] = attrs.evolve(state, task=task)
        if earlier is not None or state is not None or task.limits:
            for watcher in list(self._watchers):
                watcher.redefined(self)
        return task

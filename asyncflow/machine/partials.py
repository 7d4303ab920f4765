"""A `functools.partial` of a task, where a branch or a state is made of one.

A restart finds the task by its name and the positional arguments in the history, so that is what a partial becomes.
"""

import functools
import inspect
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, TypeVar

from asyncflow.errors import UsageError
from asyncflow.machine.callables import POSITIONAL
from asyncflow.machine.task import Task, refuse_wrapper

R = TypeVar("R")
Item = TypeVar("Item")

Target = Task[..., R] | functools.partial[Coroutine[Any, Any, R]]
if TYPE_CHECKING:
    Branch = Task[Concatenate[Item, ...], R] | functools.partial[Coroutine[Any, Any, R]]
    """A target whose first parameter takes an item."""


def for_branches(target: Target[R], shared: tuple[Any, ...], function: str) -> tuple[Task[..., R], tuple[Any, ...]]:
    """The task, and the arguments that follow each item."""
    if isinstance(target, Task):
        return target, shared
    task, args, keywords = _parts(target, function)
    if args:
        raise UsageError(
            f"{function}() passes the item first, but {task.describe()} has its first argument already, from a "
            "partial or as a method's instance; bind by keyword, or use a task that takes the item and then that value"
        )
    return task, (*shared, *_in_order(task, 1 + len(shared), keywords, function))


def for_state(target: Target[R], args: tuple[Any, ...], needs: int) -> tuple[Task[..., R], tuple[Any, ...]]:
    """The task, and the arguments that come before the values of its needs."""
    if isinstance(target, Task):
        return target, args
    task, bound, keywords = _parts(target, "add_state")
    if needs and keywords:
        raise UsageError(
            f"add_state() passes the values of its needs last, so a partial of {task.describe()} cannot bind "
            f"{min(keywords)!r} by keyword; pass it by position, before them"
        )
    return task, (*bound, *args, *_in_order(task, len(bound) + len(args), keywords, "add_state"))


def _parts(target: object, function: str) -> tuple[Task[..., Any], tuple[Any, ...], dict[str, Any]]:
    if isinstance(target, Task):
        return target, (), {}
    if isinstance(target, functools.partial):
        task, args, keywords = _parts(target.func, function)
        return task, (*args, *target.args), {**keywords, **target.keywords}
    refuse_wrapper(target, f"{function}()")
    raise TypeError(f"{target!r} is not a task; register it with @machine.task")


def _in_order(task: Task[..., Any], taken: int, keywords: dict[str, Any], function: str) -> tuple[Any, ...]:
    """The keywords' values as the arguments after the first `taken`, with defaults in the gaps."""
    if not keywords:
        return ()
    free = [each for each in task.parameters.signature.parameters.values() if each.kind in POSITIONAL][taken:]
    if misplaced := keywords.keys() - {each.name for each in free}:
        raise UsageError(
            f"{function}() stores arguments by position, so a partial of {task.describe()} cannot bind "
            f"{min(misplaced)!r}; make that an ordinary parameter, after those that {function}() passes"
        )
    while free[-1].name not in keywords:
        free.pop()
    for each in free:
        if each.name not in keywords and each.default is inspect.Parameter.empty:
            raise TypeError(f"{function}() was given no argument {each.name!r} for {task.describe()}")
    return tuple([keywords.get(each.name, each.default) for each in free])

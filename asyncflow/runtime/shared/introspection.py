"""Whether a task waits for durable things alone, so that stopping it now and rerunning it later loses nothing.

asyncio has no public way to ask what a task awaits, so this looks inside it. Whatever it does not
recognise counts as busy, which only keeps the run in memory.
"""

import asyncio
import gc
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

_LOCK_MODULES = ("asyncio.locks", "anyio._backends._asyncio")

Durable = Mapping[asyncio.Future[Any], asyncio.Task[Any] | None]
"""The futures of durable calls, and the tasks that await them."""


def awaited_by(task: asyncio.Future[Any] | None) -> asyncio.Future[Any] | None:
    return getattr(task, "_fut_waiter", None)


def _steps(task: asyncio.Task[Any]) -> Iterator[Any]:
    """The coroutines that the task is suspended in, outermost first."""
    step: Any = task.get_coro()
    while getattr(step, "cr_frame", None):
        yield step
        step = step.cr_await


def handled_by(task: asyncio.Task[Any] | None) -> list[BaseException]:
    """The exceptions that a suspended task has caught and still holds, as it does in `except` and `finally`."""
    held = [each for step in (_steps(task) if task else ()) for each in gc.get_referents(step)]
    return [each for each in held if issubclass(type(each), BaseException) and each.__traceback__ is not None]


def callbacks_of(future: asyncio.Future[Any] | None) -> list[object]:
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def woken_by(task: asyncio.Future[Any]) -> list[asyncio.Future[Any]]:
    """The task, and all that its end may pass up through: gathers, shields, waits, groups and their tasks."""
    found: dict[asyncio.Future[Any], None] = {task: None}
    queue = [task]
    for future in queue:
        for callback in callbacks_of(future):
            for each in _futures_of(callback):
                if each not in found:
                    found[each] = None
                    queue.append(each)
    return queue


def _futures_of(callback: object) -> Iterator[asyncio.Future[Any]]:
    """Those that a done callback has at hand: bound to it, in its closure, or as attributes of what is."""
    held = [getattr(callback, "__self__", None), *getattr(callback, "args", ())]
    for cell in getattr(callback, "__closure__", None) or ():
        held += gc.get_referents(cell)
    for each in held:
        if isinstance(each, asyncio.Future):
            yield each
        elif type(each).__name__ == "TaskGroup":
            yield from [value for value in vars(each).values() if isinstance(value, asyncio.Future)]


def is_locked_out(task: asyncio.Task[Any]) -> bool:
    """Whether it waits to acquire a lock or a semaphore, of asyncio's or anyio's."""
    return any(
        step.cr_code.co_name.startswith("acquire") and step.cr_frame.f_globals.get("__name__") in _LOCK_MODULES
        for step in _steps(task)
    )


def _has_loop_deadline(task: asyncio.Task[Any]) -> bool:
    """Whether it is inside an `asyncio.timeout`, which a rerun would start over."""
    for step in _steps(task):
        for held in gc.get_referents(step):  # an `async with` leaves its exit on the frame's stack
            manager = held.__self__ if type(held) is MethodType else held
            # Not `when()`: on a busy loop, a deadline may have passed without having fired yet.
            if type(manager) is asyncio.Timeout and getattr(manager, "_timeout_handler", True) is not None:
                return True
    return False


def _completing(queue: object, callers: Iterable[asyncio.Task[Any] | None]) -> Iterable[asyncio.Future[Any]] | None:
    """Before Python 3.13, `as_completed` keeps its tasks where only their done callbacks can see them."""
    for caller in callers:
        for callback in callbacks_of(caller):
            names = inspect.getclosurevars(callback).nonlocals if inspect.isfunction(callback) else {}
            if names.get("done") is queue and not names.get("timeout_handle"):
                return set(names["todo"])
    return None


def _joined_by(task: asyncio.Task[Any], durable: Durable) -> Iterable[asyncio.Future[Any]] | None:
    """The tasks that `asyncio.wait`, `as_completed` or a task group has this one waiting for."""
    for frame in (step.cr_frame for step in _steps(task)):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
        if module == "asyncio.tasks" and function == "_wait":
            return frame.f_locals["fs"] if frame.f_locals["timeout"] is None else None
        if module == "asyncio.tasks" and function.endswith("._wait_for_one"):
            names = frame.f_locals
            if "self" in names:
                return None if names["self"]._timeout_handle else set(names["self"]._todo)
            return _completing(names["done"], durable.values())
        if function.startswith("TaskGroup._") and module in (
            "asyncio.taskgroups",
            "anyio._backends._asyncio",
        ):
            return getattr(frame.f_locals.get("self"), "_tasks", None)
    return None


def is_blocked(task: asyncio.Task[Any], durable: Durable, for_good: bool) -> bool:
    """With `for_good`, no timer of the loop's may be able to end the wait either."""
    stack: list[asyncio.Future[Any]] = [task]
    while stack:
        future = stack.pop()
        if future in durable and not future.done():
            continue
        joined: Iterable[asyncio.Future[Any]] | None = getattr(future, "_children", None)  # a gather
        if isinstance(future, asyncio.Task):
            awaited = awaited_by(future)
            if awaited is None or awaited.done() or (for_good and _has_loop_deadline(future)):
                return False
            direct = awaited in durable or isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")
            joined = [awaited] if direct else _joined_by(future, durable)
        unfinished = [each for each in joined or () if not each.done()]
        if not unfinished:
            return False
        stack += unfinished
    return True

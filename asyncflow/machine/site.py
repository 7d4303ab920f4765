"""Where a task was defined, as far as that decides what the definition means."""

import inspect
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any


def _is_top_level(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_code.co_name.startswith("<")


def _holds(outer: CodeType, inner: CodeType) -> bool:
    """Whether the one's text has the other's in it."""
    return any(each is inner or _holds(each, inner) for each in outer.co_consts if isinstance(each, CodeType))


def _is_beneath_a_decorator(frame: FrameType, code: CodeType) -> bool:
    # A function's first line is that of its topmost decorator, and the frame is at the line of ours.
    last = max(line or 0 for *_, line in code.co_lines())
    return code.co_firstlineno < frame.f_lineno < last and _holds(frame.f_code, code)


def _origin(frame: FrameType) -> tuple[object, object]:
    return frame.f_globals.get("__name__"), frame.f_globals.get("__file__")


class Site:
    def __init__(self, frame: FrameType, fn: Callable[..., Any]) -> None:
        """`frame` is the one that registers `fn`."""
        self.names: dict[str, Any] = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        """Quoted annotations may name classes that are local to the function in which a machine is built."""
        defined = inspect.unwrap(fn)
        code = defined.__code__ if isinstance(defined, FunctionType) else None
        self.is_in_class = code is not None and "__qualname__" in self.names and _holds(frame.f_code, code)
        self._beneath: tuple[FrameType, str] | None = None
        if code is not None and _is_beneath_a_decorator(frame, code):
            self._beneath = frame, code.co_name
        self._execution: FrameType | None = frame
        """The execution of a module or a notebook's cell that led here."""
        while self._execution and not _is_top_level(self._execution):
            self._execution = self._execution.f_back

    def reruns(self, earlier: "Site") -> bool:
        """Whether this is a later cell of the same notebook, or a reload of the same module."""
        now, then = self._execution, earlier._execution
        return now is not None and then is not None and now is not then and _origin(now) == _origin(then)

    def decorated(self) -> object:
        """What the decorators above the machine's have made of the task, or None if there are none."""
        if self._beneath is None:
            return None
        frame, name = self._beneath
        found = frame.f_locals.get(name)
        return found.__func__ if isinstance(found, staticmethod) else found

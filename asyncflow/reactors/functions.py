"""Checking and calling what users pass in. Any function may be async or plain."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

Function = Callable[..., Any]
AsyncFunction = Callable[..., Awaitable[Any]]


def check_function(fn: object, what: str) -> None:
    if inspect.iscoroutine(fn):
        fn.close()
        raise TypeError(f"{what} takes a function, not a coroutine: pass {fn.__name__} without calling it")
    if not callable(fn):
        raise TypeError(f"{what} takes a function, not {fn!r}")


def check_count(count: object, what: str, minimum: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"{what} must be a whole number, not {count!r}")
    if count < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {count}")
    return count


def _unwrap(fn: Function) -> Function:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def is_async(fn: Function) -> bool:
    fn = _unwrap(fn)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def name_of(fn: Function) -> str:
    fn = _unwrap(fn)
    return getattr(fn, "__qualname__", type(fn).__qualname__)


async def apply(fn: Function, *args: Any) -> Any:
    """Call `fn` here, and await what it returns if that is awaitable."""
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


def discard(result: object) -> None:
    """Drop a result that nobody wants, which spares a coroutine its "never awaited" warning."""
    if inspect.iscoroutine(result):
        result.close()


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop for a thread or process of ours: uvloop's, where that is installed."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()

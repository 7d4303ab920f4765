"""The retry policy, shared by tasks and streams."""

import asyncio
import inspect
import random
from collections.abc import Callable
from datetime import datetime
from typing import Any

import attrs

from asyncflow.clock import Duration, moment, seconds

ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]
Predicate = Callable[[Any], object]

_ATTEMPTS: Any = attrs.validators.optional([attrs.validators.instance_of(int), attrs.validators.ge(1)])


def exception_types(types: object, what: str) -> tuple[type[Exception], ...]:
    """One exception class or several, as a tuple for `isinstance`."""
    found = tuple(types) if isinstance(types, tuple | list | set) else (types,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in found):
        raise TypeError(f"{what} must be an exception class or a tuple of them, not {types!r}")
    return found


def matches(error: BaseException, types: tuple[type[BaseException], ...]) -> bool:
    """`isinstance`, except that a group also matches if every exception in it does, however deeply it is nested.

    A CancelledError counts as an `Exception`. Whoever asks has ruled out a real cancel, so it is a library's.
    """
    if isinstance(error, types):
        return True
    if isinstance(error, BaseExceptionGroup):
        return all(matches(member, types) for member in error.exceptions)
    return isinstance(error, asyncio.CancelledError) and Exception in types


def _delay(value: Duration) -> float:
    return seconds(value, "a retry's delay")


def _on(value: ExceptionTypes | Predicate) -> tuple[type[Exception], ...] | Predicate:
    if callable(value) and not isinstance(value, type):
        if inspect.iscoroutinefunction(value):
            raise TypeError(f"Retry(on=) must be a plain function of the error, not the coroutine function {value!r}")
        return value
    return exception_types(value, "Retry(on=)")


def _accepts(predicate: Predicate, error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_accepts(predicate, member) for member in error.exceptions)
    return isinstance(error, Exception | asyncio.CancelledError) and bool(predicate(error))


class RetryAfter(Exception):
    """Raise this in a task or state to have it tried again after a durable pause, at no cost to its attempts.

    Until then no worker starts a call under the same rates and keys, as suits a vendor that has answered 429.
    """

    def __init__(self, delay: Duration | datetime) -> None:
        moment(delay, 0.0, "RetryAfter's delay")
        super().__init__(delay)
        self.delay = delay


@attrs.frozen
class Retry:
    """How often to try, and how long to pause in between. `attempts` counts the first try, and None is for ever.

    `on` names the errors that are worth another try: by their classes, or as a function of the error.
    """

    attempts: int | None = attrs.field(default=3, validator=_ATTEMPTS)
    delay: float = attrs.field(default=1.0, converter=_delay)
    backoff: float = attrs.field(default=2.0, validator=attrs.validators.ge(1))
    max_delay: float = attrs.field(default=60.0, converter=_delay)
    jitter: float = attrs.field(default=0.1, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    on: tuple[type[Exception], ...] | Predicate = attrs.field(default=(Exception,), converter=_on)

    def pause(self, error: BaseException, attempt: int) -> float | None:
        """Seconds to pause after try number `attempt` raised `error`, or None to give up."""
        if self.attempts is not None and attempt >= self.attempts:
            return None
        if not (matches(error, self.on) if isinstance(self.on, tuple) else _accepts(self.on, error)):
            return None
        # A first delay above the cap was asked for in so many words, so the cap only stops growth.
        cap = max(self.max_delay, self.delay)
        try:
            pause = min(self.delay * float(self.backoff) ** (attempt - 1), cap)
        except OverflowError:
            pause = cap if self.delay else 0.0
        return pause * (1 - self.jitter * random.random())

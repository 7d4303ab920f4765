"""The retry policy, shared by tasks and streams."""

import asyncio
import random

import attrs

from asyncflow.clock import Duration, seconds

ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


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


def _on(value: ExceptionTypes) -> tuple[type[Exception], ...]:
    return exception_types(value, "Retry(on=)")


@attrs.frozen
class Retry:
    """How often to try, and how long to pause in between. `attempts` counts the first try."""

    attempts: int = attrs.field(default=3, validator=[attrs.validators.instance_of(int), attrs.validators.ge(1)])
    delay: float = attrs.field(default=1.0, converter=_delay)
    backoff: float = attrs.field(default=2.0, validator=attrs.validators.ge(1))
    max_delay: float = attrs.field(default=60.0, converter=_delay)
    jitter: float = attrs.field(default=0.1, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    on: tuple[type[Exception], ...] = attrs.field(default=(Exception,), converter=_on)

    def pause(self, error: BaseException, attempt: int) -> float | None:
        """Seconds to pause after try number `attempt` raised `error`, or None to give up."""
        if attempt >= self.attempts or not matches(error, self.on):
            return None
        # A first delay above the cap was asked for in so many words, so the cap only stops growth.
        cap = max(self.max_delay, self.delay)
        try:
            pause = min(self.delay * float(self.backoff) ** (attempt - 1), cap)
        except OverflowError:
            pause = cap if self.delay else 0.0
        return pause * (1 - self.jitter * random.random())

"""From an exception to a stored failure, and back."""

import asyncio
import contextlib
import traceback
from collections.abc import Iterator

import attrs

from asyncflow.codec import Codec
from asyncflow.core.names import storable
from asyncflow.core.records import Failure
from asyncflow.errors import EncodingError, TaskFailed

_CALL = "__asyncflow_call__"
_HANDLED = "__asyncflow_handled__"


@attrs.frozen
class FailedCall:
    """The durable call that an exception came out of."""

    path: str
    caller: str
    calls_made: int
    """By its caller, at that moment."""
    failure: Failure | None = None
    own: bool = False
    """A durable timeout is the state's own error, and so its `Retry` covers it."""
    streamed: bool = False
    """It was one of the results of a loop over a fork."""


def mark(error: BaseException, call: FailedCall) -> BaseException:
    error.__dict__[_CALL] = call
    return error


def call_of(error: BaseException) -> FailedCall | None:
    return error.__dict__.get(_CALL)


class Handlers:
    """Which of an attempt's calls were made while which exception was being handled."""

    def __init__(self, ambient: BaseException | None) -> None:
        self._ambient = ambient
        self._paths: dict[object, list[str]] = {}
        self.unwinding: list[str] = []
        """The latest calls, if helper tasks made them on being cancelled."""

    def note(self, path: str, handled: BaseException | None, by_state: list[BaseException] | None) -> None:
        """For a call from a helper task, `by_state` is what the state's own task is handling."""
        if by_state is None:
            self.unwinding = []
        elif isinstance(handled, asyncio.CancelledError):
            self.unwinding.append(path)
        for error in (handled, *(by_state or ())):
            if error is not None and error is not self._ambient:
                # Exceptions cannot be referred to weakly, and keeping them would keep their frames.
                self._paths.setdefault(error.__dict__.setdefault(_HANDLED, object()), []).append(path)

    def of(self, error: BaseException) -> list[str]:
        paths = self._paths.get(error.__dict__.get(_HANDLED), [])
        return paths + self.unwinding if isinstance(error, BaseExceptionGroup) else paths


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from leaves(each)
    else:
        yield error


def related(error: BaseException) -> list[BaseException]:
    """The exception, its causes and contexts, and the members of any groups among them."""
    found, seen = [error], {id(error)}
    for each in found:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found


def _text(error: BaseException) -> str:
    try:
        return storable(str(error))
    except Exception:
        return "<the exception's __str__ failed>"


def capture(error: BaseException, state: str, raises: tuple[type[Exception], ...], codec: Codec) -> Failure:
    """A call's failure that escapes its caller stays the same failure, so the root cause reaches the top."""
    call = call_of(next(leaves(error)))
    listed = isinstance(error, raises) and not isinstance(error, TaskFailed)
    if call is not None and call.failure is not None:
        known = call.failure
        failure = Failure(known.type, known.message, known.traceback, known.state)
    else:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("asyncflow.runtime."):
            frames = frames.tb_next
        trace = storable("".join(traceback.format_exception(type(error), error, frames)))
        failure = Failure(storable(type(error).__name__), _text(error), trace, state)
    if listed:
        try:
            stored, failure.data = _stored_form(error, raises, codec)
            failure.qualname = _qualname(stored)
        except EncodingError as misfit:
            message = f"state {state!r} raised {failure.type}: {failure.message}, which cannot be stored: {misfit}"
            return Failure("EncodingError", storable(message), failure.traceback, failure.state)
    return failure


def _stored_form(error: BaseException, raises: tuple[type[Exception], ...], codec: Codec) -> tuple[type, bytes]:
    """The exception whole or, if it holds what cannot be stored, its message under the nearest class that will do."""
    try:
        return type(error), codec.encode_error(error)
    except EncodingError:
        for cls in (cls for cls in type(error).__mro__ if issubclass(cls, raises)):
            with contextlib.suppress(Exception):
                bare = cls.__new__(cls)
                bare.args = (_text(error),)
                str(codec.decode_error(cls, data := codec.encode_error(bare)))
                return cls, data
        raise


def _qualname(cls: type) -> str:
    return storable(f"{cls.__module__}.{cls.__qualname__}")


def revive(failure: Failure, raises: tuple[type[Exception], ...], codec: Codec) -> BaseException:
    if failure.data is None:
        return failure.as_error()
    classes = list(raises)
    for cls in classes:
        classes += cls.__subclasses__()
    namesakes = [cls for cls in classes if cls.__name__ == failure.qualname.rpartition(".")[2]]
    if not namesakes:
        raise EncodingError(f"{failure.type} is no longer among the exceptions that its task lists in `raises`")
    exact = (cls for cls in namesakes if _qualname(cls) == failure.qualname)
    return codec.decode_error(next(exact, namesakes[0]), failure.data)

"""The record that an attempt's return value or exception becomes. These are functions of their arguments alone."""

import asyncio
from collections.abc import Callable, Set

import attrs

from asyncflow.clock import Clock, moment
from asyncflow.codec import as_sent
from asyncflow.core import records as r
from asyncflow.core.state import STATE, Node, RunState
from asyncflow.errors import EncodingError, Skip, UsageError
from asyncflow.machine.functions import Again
from asyncflow.machine.plan import Plan
from asyncflow.machine.signature import Signature
from asyncflow.retry import RetryAfter
from asyncflow.runtime.attempt.aftermath import Aftermath
from asyncflow.runtime.replay import failures


class Unfit(Exception):
    """A return value cannot be recorded. Its arguments are what it was, and the error."""

    def naming(self, state: str) -> Exception:
        what, error = self.args
        named: Exception = type(error)(f"{what} state {state!r}: {error}")
        return named


@attrs.frozen
class Ending:
    """How an attempt failed."""

    state: str
    error: BaseException
    is_final: bool = False
    """Another attempt would only repeat the error."""
    timed_out: bool = False
    answers: Callable[[list[BaseException]], Set[str]] = lambda errors: frozenset()
    """The calls that it made on account of any of those errors."""
    in_time: Set[str] = frozenset()
    """Its timeouts whose blocks ended well."""
    tag: str = ""


def success(
    node: Node, signature: Signature, value: object, growth: r.Growth | None, tag: str, clock: Clock
) -> r.Record:
    try:
        if type(value) is not Again:
            data = signature.result.encode(value)
            return r.Done(node.path, data if node.parent else as_sent(data), growth, tag)
        if node.cancelled:
            return r.Stopped(node.path)
        signature.check(len(value.args))
        due = None if value.after is None else moment(value.after, clock.time(), "after")
        return r.Looped(node.path, signature.encode(value.args), due, growth, forgets=True)
    except (EncodingError, TypeError) as error:
        raise Unfit("again() in" if type(value) is Again else "the result of", error) from None


def retry_after(error: BaseException, now: float) -> float | None:
    """The latest time that the error asks for, if it is a `RetryAfter` or a group that has some."""
    asked = [moment(each.delay, now, "delay") for each in failures.leaves(error) if isinstance(each, RetryAfter)]
    return max(asked, default=None)


def failure(state: RunState, node: Node, plan: Plan, signature: Signature, ending: Ending, now: float) -> r.Record:
    error, is_final, task = ending.error, ending.is_final, signature.task
    if isinstance(error, asyncio.CancelledError) and node.cancelled:
        return r.Stopped(node.path)
    if isinstance(error, Skip) and node.kind == STATE:
        return r.Skipped(node.path)
    if isinstance(error, asyncio.CancelledError) and ending.timed_out:
        error = TimeoutError(f"state {ending.state!r} took more than {task.timeout:g} s")
        error.__cause__ = ending.error
    elif isinstance(error, Skip):
        error = UsageError(f"{ending.state!r} raised Skip, but only a declared or added state can be skipped")
        error.__cause__, is_final = ending.error, True
    stored = failures.capture(error, ending.state, task.raises, plan.codec)

    def aftermath_of(related: list[BaseException]) -> Aftermath:
        return Aftermath(state, node, related, ending.answers(related), ending.in_time, plan.is_harmless)

    aftermath = aftermath_of(failures.related(error))
    # A cancel that has not reached it yet costs it no attempts, as a repair of its caller may go on with it.
    is_final |= aftermath.passed_on or bool(node.interrupted)
    leaves = list(failures.leaves(error))
    due, asked, is_free = None, retry_after(error, now), all([isinstance(each, RetryAfter) for each in leaves])
    if is_free and not is_final:
        due = asked
    elif not (is_final or signature.retry is None or any(isinstance(each, task.raises) for each in leaves)):
        try:
            others = error.split(RetryAfter)[1] if asked and isinstance(error, BaseExceptionGroup) else None
            pause = signature.retry.pause(others or error, node.failures + 1)
            due = None if pause is None else max(now + pause, asked or now)
        except Exception as misfit:
            stored.message += f" (not retried: the `on` of its Retry raised {type(misfit).__name__}: {misfit})"
    if due is not None:
        # A policy replays the failures of calls, and so the handling of them. Only its own error may not come again.
        own = aftermath_of(failures.related(error, replayed=False))
        if own.compensation is None:
            released = {*aftermath.harmless_answers(), *(() if own.replays_its_way_out() else own.released())}
            return r.Retrying(node.path, stored, due, own.reopen(), ending.tag, tuple(sorted(released)), is_free)
        stored.message += (
            f" (not retried: while handling this it called {own.compensation.task!r}, which may have undone "
            f"its earlier calls; if it undoes nothing, mark it harmless=True)"
        )
    reopen, undone = tuple(dict.fromkeys([*aftermath.reopen(), *aftermath.overtaken()])), aftermath.compensation
    return r.Failed(node.path, stored, reopen, aftermath.causes(), undone is not None, ending.tag, aftermath.released())

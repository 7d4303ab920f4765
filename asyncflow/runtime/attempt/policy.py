"""The record that an attempt's return value or exception becomes. These are functions of their arguments alone."""

import asyncio
from collections.abc import Set

import attrs

from asyncflow.clock import Clock, moment
from asyncflow.core import records as r
from asyncflow.core.state import STATE, Node, RunState
from asyncflow.errors import EncodingError, Skip, UsageError
from asyncflow.machine.functions import Again
from asyncflow.machine.plan import Plan
from asyncflow.machine.signature import Signature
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
    answers: Set[str] = frozenset()
    """The calls that it made on account of the error."""
    in_time: Set[str] = frozenset()
    """Its timeouts whose blocks ended well."""
    tag: str = ""


def success(
    node: Node, signature: Signature, value: object, growth: r.Growth | None, tag: str, clock: Clock
) -> r.Record:
    try:
        if type(value) is not Again:
            return r.Done(node.path, signature.result.encode(value), growth, tag)
        if node.cancelled:
            return r.Stopped(node.path)
        signature.check(len(value.args))
        due = None if value.after is None else moment(value.after, clock.time(), "after")
        return r.Looped(node.path, signature.encode(value.args), due, growth)
    except (EncodingError, TypeError) as error:
        raise Unfit("again() in" if type(value) is Again else "the result of", error) from None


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
    aftermath = Aftermath(state, node, error, ending.answers, ending.in_time, plan.is_harmless)
    # A cancel that has not reached it yet costs it no attempts, as a repair of its caller may go on with it.
    is_final = is_final or aftermath.passed_on or bool(node.interrupted) or isinstance(error, task.raises)
    pause = None if is_final or signature.retry is None else signature.retry.pause(error, node.failures + 1)
    undoing = aftermath.compensation
    if pause is not None and undoing is None:
        return r.Retrying(
            node.path, stored, now + pause, aftermath.reopen(), ending.tag, aftermath.released_by_policy()
        )
    if pause is not None and undoing is not None:
        stored.message += (
            f" (not retried: while handling this it called {undoing.task!r}, which may have undone "
            f"its earlier calls; if it undoes nothing, mark it harmless=True)"
        )
    reopen = tuple(dict.fromkeys([*aftermath.reopen(), *aftermath.overtaken()]))
    return r.Failed(
        node.path, stored, reopen, aftermath.causes(), undoing is not None, ending.tag, aftermath.released()
    )

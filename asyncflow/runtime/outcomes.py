"""The record that an attempt's return value or exception becomes."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from asyncflow.clock import moment
from asyncflow.core import records as r
from asyncflow.core.state import STATE
from asyncflow.errors import EncodingError, Skip, UsageError
from asyncflow.logs import log
from asyncflow.machine.functions import Again
from asyncflow.runtime import failures
from asyncflow.runtime.aftermath import Aftermath

if TYPE_CHECKING:
    from asyncflow.runtime.attempt import Attempt


def success(attempt: Attempt, value: object) -> r.Record:
    node, signature, growth = attempt.node, attempt.signature, None
    if attempt.pending is not None:
        if conflict := attempt.pending.conflict():
            return failure(attempt, conflict, retry=False)
        growth = attempt.pending.growth
    try:
        if type(value) is not Again:
            return r.Done(node.path, signature.result.encode(value), growth, attempt.tag)
        if node.cancelled:
            return r.Stopped(node.path)
        signature.check(len(value.args))
        due = None if value.after is None else moment(value.after, attempt.run.host.clock.time(), "after")
        return r.Looped(node.path, signature.encode(value.args), due, growth)
    except (EncodingError, TypeError) as error:
        what = "again() in" if type(value) is Again else "the result of"
        return failure(attempt, type(error)(f"{what} state {attempt.state!r}: {error}"), retry=False)


def failure(attempt: Attempt, error: BaseException, retry: bool) -> r.Record:
    run, node, task = attempt.run, attempt.node, attempt.signature.task
    if isinstance(error, asyncio.CancelledError):
        if node.cancelled:
            return r.Stopped(node.path)
        if attempt.time_limit is not None and attempt.time_limit.expired:
            cancel, error = error, TimeoutError(f"state {attempt.state!r} took more than {task.timeout:g} s")
            error.__cause__ = cancel
    elif isinstance(error, Skip):
        if node.kind == STATE:
            return r.Skipped(node.path)
        skip, retry = error, False
        error = UsageError(f"{attempt.state!r} raised Skip, but only a declared or added state can be skipped")
        error.__cause__ = skip
    stored = failures.capture(error, attempt.state, task.raises, run.host.codec)
    aftermath = Aftermath(run.state, node, error, attempt.calls, run.plan.is_harmless)
    policy = attempt.signature.retry
    # A cancel that has not reached it yet costs it no attempts, as a repair of its caller may go on with it.
    if retry and policy and not (aftermath.passed_on or node.interrupted or isinstance(error, task.raises)):
        pause = policy.pause(error, node.failures + 1)
        if pause is not None and aftermath.compensation is None:
            log.info(
                "run %r: state %r failed with %s, and is tried again in %.3g s",
                run.id,
                attempt.state,
                stored.type,
                pause,
            )
            due = run.host.clock.time() + pause
            return r.Retrying(node.path, stored, due, aftermath.reopen(), attempt.tag, aftermath.released_by_policy())
        if pause is not None and aftermath.compensation is not None:
            stored.message += (
                f" (not retried: while handling this it called {aftermath.compensation.task!r}, which may have undone "
                f"its earlier calls; if it undoes nothing, mark it harmless=True)"
            )
    reopen = tuple(dict.fromkeys([*aftermath.reopen(), *aftermath.overtaken()]))
    compensated = aftermath.compensation is not None
    return r.Failed(node.path, stored, reopen, aftermath.causes(), compensated, attempt.tag, aftermath.released())

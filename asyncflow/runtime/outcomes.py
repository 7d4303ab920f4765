"""The record that an attempt's return value or exception becomes."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from asyncflow.clock import moment
from asyncflow.core import records as r
from asyncflow.core.names import CALL
from asyncflow.core.state import BRANCH, FAILED, STATE, STOPPED, WAIT
from asyncflow.errors import EncodingError, Skip, UsageError
from asyncflow.logs import log
from asyncflow.machine.functions import Again
from asyncflow.runtime import failures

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
    related = failures.related(error)
    origins = [o for each in related if (o := failures.origin_of(each)) and o.path.startswith(node.path + CALL)]
    made = attempt.calls.made if attempt.calls else 0
    # What was cancelled on the way out must go on in the next attempt, or that would wait for ever.
    unwound = any(isinstance(each, BaseExceptionGroup) for each in related)
    in_time = set(attempt.calls.in_time if attempt.calls else ())
    reopen = [
        child.path
        for child in run.state.children(node)
        if child.path not in in_time
        and child.kind != BRANCH
        and child.abandoned
        and (unwound or child.abandoned > node.last_call)
    ]
    reopen += {origin.path: None for origin in origins if origin.own and origin.calls_made == made}
    passed_on = any((origin := failures.origin_of(leaf)) and not origin.own for leaf in failures.leaves(error))
    policy = attempt.signature.retry
    # A cancel that has not reached it yet costs it no attempts, as a repair of its caller may go on with it.
    if retry and policy and not (passed_on or node.interrupted or isinstance(error, task.raises)):
        pause = policy.pause(error, node.failures + 1)
        if pause is not None:
            log.info(
                "run %r: state %r failed with %s, and is tried again in %.3g s",
                run.id,
                attempt.state,
                stored.type,
                pause,
            )
            return r.Retrying(node.path, stored, run.host.clock.time() + pause, tuple(reopen), attempt.tag)
    # A cancel from above may have stopped its calls, and then been overtaken by this failure.
    reopen += [
        child.path
        for child in run.state.children(node)
        if child.cancelled and child.status == STOPPED and not child.abandoned
    ]
    nodes = run.state.nodes
    causes = {
        o.path: None
        for o in origins
        if not o.own and o.path in nodes and (nodes[o.path].status == FAILED or nodes[o.path].kind == WAIT)
    }
    compensated = any(map(failures.was_answered, related)) or any(
        origin.calls_made < made for origin in origins if nodes.get(origin.path, node).parent == node.path
    )
    return r.Failed(node.path, stored, tuple(dict.fromkeys(reopen)), tuple(causes), compensated, attempt.tag)

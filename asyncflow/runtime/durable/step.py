"""Calling a task from inside a state."""

import functools
from typing import Any

from asyncflow.core import records as r
from asyncflow.core.state import CALL, OPEN, Node
from asyncflow.machine.context import Call
from asyncflow.machine.signature import Signature
from asyncflow.machine.task import Task
from asyncflow.runtime.attempt.attempt import Attempt
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.replay import values
from asyncflow.runtime.replay.calls import Calls


def call(scope: Scope, task: Task[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], key: str | None) -> Call:
    calls, signature, keywords = scope.calls or scope.open_calls(), scope.run.plan.signature(task), tuple(kwargs)
    signature.check(len(args), keywords)
    encoded = signature.encode(args) + signature.encode_keywords(kwargs) if kwargs else signature.encode(args)
    called = r.Called(calls.reserve(signature.name, key), signature.name, encoded, keywords, task.harmless)
    return calls.promise(called.path, _call(scope, calls, signature, called, key is None))


async def _call(scope: Scope, calls: Calls, signature: Signature, called: r.Called, compare: bool) -> Any:
    run, load, tag = calls.run, None, "" if compare else signature.name
    node = await calls.enter(called, CALL)
    if node is None:
        run.record(called)
        node = run.state.nodes[called.path]
        calls.launch(node, Attempt(run, scope.operations, node, scope, signature, calls.ended, tag).start)
    else:
        if compare and node.args is not None:
            values.compare(calls, node, (node.args, node.keywords), (called.args, called.keywords), signature)
        if node.status == OPEN:
            calls.resume(node, Attempt(run, scope.operations, node, scope, signature, calls.ended, tag).start)
        else:
            load = functools.partial(_recall, calls, node, signature, called if compare else None)
    return values.result(calls, node, signature, await calls.outcome(node, calls.expect(node, load)))


async def _recall(calls: Calls, node: Node, signature: Signature, fresh: r.Called | None, _: object) -> r.Record:
    if fresh is not None and node.args is None:
        stored = await calls.run.recall(node.added, r.Called)
        values.compare(calls, node, (stored.args, stored.keywords), (fresh.args, fresh.keywords), signature)
    return await calls.run.outcome_of(node, None)

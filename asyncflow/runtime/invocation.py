"""Calling a task from inside a state."""

from __future__ import annotations

import functools
from typing import Any

from asyncflow.core import records as r
from asyncflow.core.state import CALL, OPEN, Node
from asyncflow.machine.context import Call
from asyncflow.machine.signature import Signature
from asyncflow.machine.task import Task
from asyncflow.runtime.attempt import Attempt
from asyncflow.runtime.calls import Calls


def call(calls: Calls, task: Task[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], key: str | None) -> Call:
    signature = calls.run.plan.signature(task)
    keywords = tuple(kwargs)
    signature.check(len(args), keywords)
    encoded = signature.encode(args) + signature.encode_keywords(kwargs) if kwargs else signature.encode(args)
    path = calls.reserve(signature.name, key)
    coroutine = _call(calls, signature, r.Called(path, signature.name, encoded, keywords, task.harmless), key is None)
    return calls.promise(path, coroutine)


async def _call(calls: Calls, signature: Signature, called: r.Called, compare: bool) -> Any:
    run, load = calls.run, None
    node = await calls.enter(called, CALL)
    if node is None:
        run.write(called)
        node = run.state.nodes[called.path]
        calls.live[node.path] = None
        _start(calls, node, signature, compare)
    else:
        if compare and node.args is not None:
            calls.check(node, node, (called.args, called.keywords), signature)
        if node.status == OPEN:
            calls.resume(node, functools.partial(_start, calls, node, signature, compare))
        else:
            load = functools.partial(_recall, calls, node, signature, called if compare else None)
    return calls.value(node, signature, await calls.outcome(node, calls.expect(node, load)))


def _start(calls: Calls, node: Node, signature: Signature, named_by_path: bool) -> None:
    attempt = Attempt(calls.run, node, calls.scope, signature, calls.ended)
    if not named_by_path:
        attempt.tag = signature.name
    attempt.start()


async def _recall(calls: Calls, node: Node, signature: Signature, fresh: r.Called | None, _: object) -> r.Record:
    if fresh is not None and node.args is None:
        calls.check(node, await calls.run.recall(node.added, r.Called), (fresh.args, fresh.keywords), signature)
    return await calls.run.outcome_of(node, None)

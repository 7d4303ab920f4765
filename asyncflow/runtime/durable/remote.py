"""A task on another task list: a child run there does the work, and a stand-in here waits for it.

The child has that one task as its only state, so retries, timeouts, calls and clean-up happen where
the work does. What the task adds or emits comes back with its result.
"""

from typing import Any

import msgspec

from asyncflow.core import records as r
from asyncflow.core.names import ON_LIST
from asyncflow.core.state import FAILED
from asyncflow.errors import EncodingError, Skip
from asyncflow.machine.context import CONTEXT
from asyncflow.machine.signature import Signature
from asyncflow.runtime.attempt.scope import Scope
from asyncflow.runtime.durable.children import spawn
from asyncflow.runtime.replay import values
from asyncflow.runtime.replay.keys import REMOTE
from asyncflow.runtime.run import reasons


class _Job(msgspec.Struct):
    """The child's input."""

    task: str
    args: list[msgspec.Raw]
    keywords: tuple[str, ...]
    run_id: str
    state: str
    key: str
    in_branch: bool


def queue_name(machine: str, task_list: str) -> str:
    return f"{machine}{ON_LIST}{task_list}"


def assignment(input: bytes) -> r.Assigned:
    job = msgspec.json.decode(input, type=_Job)
    origin = r.Origin(job.run_id, job.state, job.key, job.in_branch)
    return r.Assigned(job.task, tuple(map(bytes, job.args)), job.keywords, origin)


def stand_in(signature: Signature) -> Signature:
    return signature.delegating_to(_delegate)


async def _delegate(*args: Any, **kwargs: Any) -> Any:
    attempt: Any = CONTEXT.get()
    assert isinstance(attempt, Scope)
    run, calls, signature = attempt.run, attempt.open_calls(), attempt.signature
    assert signature.task.task_list is not None
    encoded = [msgspec.Raw(arg) for arg in signature.encode(args) + signature.encode_keywords(kwargs)]
    job = _Job(
        signature.name,
        encoded,
        tuple(kwargs),
        attempt.home,
        attempt.state,
        attempt.idempotency_key,
        attempt.is_in_branch(),
    )
    queue = queue_name(run.plan.name, signature.task.task_list)
    spawned = r.Spawned(calls.reserve(REMOTE, None), queue, (msgspec.json.encode(job),), None)
    node, outcome = await spawn(calls, spawned, None, False)
    path = node.path
    if node.status == FAILED:
        raise values.error(calls, path, outcome.failure, signature.task.raises)
    [output] = outcome.outputs.values()
    if output.value is None:
        raise Skip
    if outcome.growth is not None:
        attempt.open_pending("add_state").adopt(
            outcome.growth, attempt.identify_in_join() if outcome.growth.branches else None
        )
    try:
        return signature.result.decode(output.value)
    except EncodingError as error:
        raise run.block(reasons.stale(path, error)) from None

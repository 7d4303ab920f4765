"""The reason in a run's row, which lists show without reading its history.

One is made each time that a run comes to rest, so it names one cause and looks at little. `describe()` gives them all.
"""

from collections.abc import Reversible
from itertools import islice

from asyncflow.core.names import ON_LIST, show, storable
from asyncflow.core.records import Closed, Failure
from asyncflow.core.state import CHILD, FAILED, RunState

_LOOKS = 32


def _failed(failure: Failure) -> str:
    return storable(str(failure.as_error()), 2000)


def why_waiting(state: RunState, members: Reversible[str], limits: str, has_timer: bool, now: float) -> str | None:
    """`members` are the paths of what is in progress, oldest first. Trouble is named before an ordinary wait."""
    reason = _cause(state, members, limits, has_timer, now)
    return "; ".join(filter(None, ["it is being cancelled", reason])) if state.cancelled else reason


def _cause(state: RunState, members: Reversible[str], limits: str, has_timer: bool, now: float) -> str | None:
    nodes, child = state.nodes, None
    if state.failed and (failure := nodes[state.failed[0]].failure):
        return _failed(failure)
    for path in islice(reversed(members), _LOOKS):
        if (node := nodes.get(path)) is None:
            continue
        if node.kind == CHILD:
            child = node
        elif node.failure and node.due and node.due > now:
            return f"{show(path)} waits for its next attempt, after {node.failure.type}: {node.failure.message:.200}"
        elif node.barrier and node.barrier.failed and (failure := nodes[node.barrier.failed[0]].failure):
            return _failed(failure)
    if limits:
        return f"it waits for the limit {limits}"
    for event in state.waiters:
        return f"it waits for the event {event!r}"
    if child is not None:
        _, is_task, task_list = child.task.partition(ON_LIST)
        return f"it waits for the task list {task_list!r}" if is_task else f"it waits for a child run of {child.task!r}"
    if has_timer:
        return "it waits for a timer"
    for event in () if members else islice(state.dependents, _LOOKS):
        if event not in nodes and event not in state.outputs:
            return f"it waits for the event {event!r}"
    return None


def why_closed(state: RunState, closed: Closed) -> str | None:
    """For a run that has failed or been cancelled."""
    if closed.failure is not None:
        return _failed(closed.failure)
    for node in state.nodes.values():
        if node.status == FAILED and node.interrupted and not node.abandoned:
            # A branch whose failure is among its fork's results has left it in the history.
            return f"its clean-up failed: {_failed(node.failure) if node.failure else show(node.path)}"
    failure = state.nodes[state.failed[0]].failure if state.failed else None
    return f"before the cancel, {_failed(failure)}" if failure else None

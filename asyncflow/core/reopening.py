"""Opening a subtree again, after a cancel or after a failure, so that the next attempt goes on with it."""

from asyncflow.core import tree
from asyncflow.core.barrier import without
from asyncflow.core.state import BRANCH, CHILD, FAILED, OPEN, STOPPED, WAIT, Node, RunState


def _open(state: RunState, node: Node) -> None:
    if node.kind == BRANCH and node.status != OPEN:
        barrier = state.nodes[node.parent].barrier
        assert barrier is not None
        barrier.open += 1
    node.status, node.settled = OPEN, 0


def reopen(state: RunState, call: Node) -> None:
    """Undo the abandonment of a call. It begins afresh only if it has cleaned up."""
    call.abandoned = 0
    if call.kind == WAIT:
        tree.forget(state, call)
    elif call.status == FAILED:
        if not compensated(state, call):
            repair(state, call)
    elif call.cancelled and call.status in (OPEN, STOPPED):
        if call.resumable:
            call.cancelled, call.resumable, call.resumed = False, False, state.seq
        elif call.kind == CHILD or call.cleaned_up:
            tree.restart(state, call)
            call.held = call.looped = None
        else:
            _uncancel(state, call)
        _open(state, call)


def _uncancel(state: RunState, call: Node) -> None:
    if call.interrupted:
        tree.release(state, call, [child.path for child in state.children(call) if child.added > call.interrupted])
    # A fork's source is stopped with no record of its own, after the last call that it made.
    told = call.interrupted or (call.last_call if call.barrier else state.seq)
    call.cancelled, call.interrupted = False, 0
    for child in state.children(call):
        if child.abandoned > told or (child.cancelled and not child.abandoned and child.status != FAILED):
            reopen(state, child)


def causes_of(state: RunState, node: Node) -> list[Node]:
    """What directly caused a node's failure. A fork whose results were raised comes before those branches."""
    found, nodes = [], state.nodes
    for cause in [nodes[path] for path in (node.barrier.failed if node.barrier else node.causes) if path in nodes]:
        if cause.kind == BRANCH and cause.parent != node.path:  # the node took its failure as a result
            found.append(join := nodes[cause.parent])
            found += [each for each in failed_branches(state, join) if each.settled >= cause.settled]
        else:
            found.append(cause)
    return found


def _escaped(state: RunState, failed: Node) -> list[Node]:
    """A failed node, and every failure beneath it that caused its own."""
    found = [failed]
    for node in found:
        found += causes_of(state, node)
    return found


def failed_branches(state: RunState, join: Node) -> list[Node]:
    return [child for child in state.children(join) if child.kind == BRANCH and child.status == FAILED]


def compensated(state: RunState, failed: Node) -> Node | None:
    """A node that made further calls on account of the failure, if there is one."""
    return next((node for node in _escaped(state, failed) if node.compensated), None)


def repair(state: RunState, failed: Node, force: bool = False) -> None:
    escaped = _escaped(state, failed)
    _withdraw_results(state, escaped)
    for node in escaped:
        if node.kind == WAIT:
            tree.forget(state, node)
            continue
        _open(state, node)
        node.failures, node.due, node.causes, node.repaired, node.forced = 0, None, (), True, force
        node.cancelled, node.cleaned_up, node.interrupted = False, False, 0
        if node.barrier:
            node.barrier.failed = []
    for node in reversed(escaped):
        if node.compensated and not node.handling:  # 0.1.0 did not record which calls those were
            tree.set_aside(state, node, state.children(node))
        tree.release(state, node, node.handling)
        node.compensated, node.handling = False, ()


def _withdraw_results(state: RunState, escaped: list[Node]) -> None:
    """Failures that had taken their place among a fork's results give it up."""
    places: dict[str, set[int]] = {}
    for node in escaped:
        if node.kind == BRANCH:
            places.setdefault(node.parent, set()).add(node.settled)
    for path, seqs in places.items():
        if (barrier := state.nodes[path].barrier) and barrier.tolerant:
            barrier.outcomes = without(barrier.outcomes, seqs)
            state.results -= len(seqs)

"""Changes to a whole subtree: forgetting it, cancelling it, and opening it again."""

from asyncflow.core.barrier import count
from asyncflow.core.events import stop_listening
from asyncflow.core.names import show
from asyncflow.core.state import BRANCH, CHILD, FAILED, OPEN, STOPPED, WAIT, Node, RunState


def attach(state: RunState, node: Node) -> None:
    parent = state.nodes[node.parent]
    if parent.children is None:
        parent.children = {}
    parent.children[node.path] = None
    parent.last_call = state.seq
    # Clean-up may get the path of a call that had begun, unrecorded, before a crash. It must not get its key too.
    node.round = parent.interrupted
    state.nodes[node.path] = node


def forget_children(state: RunState, node: Node) -> None:
    beneath = list(node.children or ())
    node.children = None
    while beneath:
        child = state.nodes.pop(beneath.pop())
        if child.children:
            beneath.extend(child.children)
        if child.barrier is not None:
            state.results -= count(child.barrier.outcomes) + len(child.barrier.queue)
        elif child.status == OPEN and child.kind == WAIT:
            stop_listening(state, child)
        elif child.status == OPEN and child.kind == CHILD:
            _orphan(state, child)


def _orphan(state: RunState, child: Node) -> None:
    """A child run must not escape, so it stays on at the top level until it has been cancelled."""
    child.child_id = state.child_id(child)
    child.path, child.parent, child.cancelled = f"{show(child.path)}@{state.seq}", "", True
    state.nodes[child.path] = child
    state.active += 1
    state.agenda.ready.append(child.path)


def forget(state: RunState, node: Node) -> None:
    if node.children:
        forget_children(state, node)
    del state.nodes[node.path]
    if siblings := node.parent and state.nodes[node.parent].children:
        del siblings[node.path]


def restart(state: RunState, node: Node) -> None:
    """The one reset: the node begins afresh, with no calls behind it and new idempotency keys."""
    forget_children(state, node)
    node.round = state.seq
    node.failures = node.last_call = node.interrupted = 0
    node.due = node.patches = node.failure = None
    node.cancelled = node.amended = node.compensated = False
    node.causes = ()


def cancel(state: RunState, top: Node) -> None:
    """Mark what is open at and beneath `top`. What is already cleaning up is left to finish."""
    nodes = [top]
    while nodes:
        node = nodes.pop()
        if node.status != OPEN or node.cancelled:
            continue
        node.cancelled = True
        state.agenda.cancelled.append(node.path)
        if node.kind == WAIT:
            stop_listening(state, node)
            node.status = STOPPED
        nodes.extend(state.children(node))


def _open(state: RunState, node: Node) -> None:
    if node.kind == BRANCH and node.status != OPEN:
        barrier = state.nodes[node.parent].barrier
        assert barrier is not None
        barrier.open += 1
    node.status, node.settled = OPEN, 0


def reopen(state: RunState, call: Node) -> None:
    """Undo the abandonment of a call, so that the next attempt goes on with it."""
    call.abandoned = 0
    if call.kind == WAIT:
        forget(state, call)
    elif call.status == FAILED:
        if not compensated(state, call):
            repair(state, call)
    elif call.cancelled and call.status in (OPEN, STOPPED):
        if call.kind == CHILD or call.cleaned_up:
            restart(state, call)
            call.held = call.looped = None
        else:
            # A fork's source is stopped with no record of its own, after the last call that it made.
            told = call.interrupted or (call.last_call if call.barrier else state.seq)
            call.cancelled, call.interrupted = False, 0
            for child in state.children(call):
                if child.abandoned > told or (child.cancelled and not child.abandoned and child.status != FAILED):
                    reopen(state, child)
        _open(state, call)


def _escaped(state: RunState, failed: Node) -> list[Node]:
    """A failed node, and every failure beneath it that caused its own."""
    found = [failed]
    for node in found:
        paths = node.barrier.failed if node.barrier else node.causes
        found.extend(state.nodes[path] for path in paths if path in state.nodes)
    return found


def compensated(state: RunState, failed: Node) -> Node | None:
    """A node that made further calls on account of the failure, if there is one."""
    return next((node for node in _escaped(state, failed) if node.compensated), None)


def repair(state: RunState, failed: Node) -> None:
    for node in _escaped(state, failed):
        if node.kind == WAIT:
            forget(state, node)
            continue
        _open(state, node)
        node.failures, node.due, node.causes, node.repaired = 0, None, (), True
        node.cancelled, node.interrupted = False, 0
        if node.barrier:
            node.barrier.failed = []

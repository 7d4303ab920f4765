"""Changes to a whole subtree: attaching it, forgetting it, setting it aside and cancelling it."""

from collections.abc import Iterable

from asyncflow.core.barrier import count
from asyncflow.core.events import stop_listening
from asyncflow.core.names import ON_LIST, show
from asyncflow.core.state import CHILD, OPEN, STOPPED, WAIT, Node, RunState


def attach(state: RunState, node: Node) -> None:
    parent = state.nodes[node.parent]
    if parent.children is None:
        parent.children = {}
    parent.children[node.path] = None
    parent.last_call = state.seq
    if parent.interrupted or parent.renewed:
        # Clean-up may get the path of a call that had begun, unrecorded, before a crash. It must not get its key too.
        node.round = max(parent.interrupted, parent.renewed)
        parent.cleaned_up |= bool(parent.interrupted and not node.harmless)
    state.nodes[node.path] = node


def forget_children(state: RunState, node: Node) -> None:
    beneath = list(node.children or ())
    node.children = None
    if node.barrier is not None:
        beneath += node.barrier.chunks
        node.barrier.chunks.clear()
    while beneath:
        child = state.nodes.pop(beneath.pop())
        if child.children:
            beneath.extend(child.children)
        if child.barrier is not None:
            beneath.extend(child.barrier.chunks)
            state.results -= count(child.barrier.outcomes) + len(child.barrier.queue)
        elif child.status == OPEN and child.kind == WAIT:
            stop_listening(state, child)
        elif child.status == OPEN and child.kind == CHILD:
            _orphan(state, child)
        elif child.kind == CHILD and ON_LIST in child.task:
            state.agenda.forgotten.append(state.child_id(child))


def _orphan(state: RunState, child: Node) -> None:
    """A child run must not escape, so it stays on at the top level until it has been cancelled."""
    child.child_id = state.child_id(child)
    child.path, child.parent, child.cancelled = f"{show(child.path)}@{state.seq}", "", True
    state.nodes[child.path] = child
    state.active += 1
    state.agenda.ready.append(child.path)


def forget(state: RunState, node: Node) -> None:
    if node.children or node.barrier is not None:
        forget_children(state, node)
    if node.barrier is not None:
        state.results -= count(node.barrier.outcomes) + len(node.barrier.queue)
    del state.nodes[node.path]
    if siblings := node.parent and state.nodes[node.parent].children:
        del siblings[node.path]


def restart(state: RunState, node: Node) -> None:
    """The one reset: the node begins afresh, with no calls behind it and new idempotency keys."""
    forget_children(state, node)
    node.round = state.seq
    node.failures = node.last_call = node.interrupted = node.renewed = node.resumed = 0
    node.due = node.patches = node.failure = node.matches = node.joined = None
    node.cancelled = node.corrected = node.compensated = node.cleaned_up = node.resumable = False
    node.causes = node.handling = ()


def set_aside(state: RunState, caller: Node, calls: Iterable[Node]) -> None:
    """The calls keep their outcomes and lose their keys. A wait among them takes nothing until it is matched."""
    caller.renewed = state.seq
    for call in calls:
        call.aside, call.matched = True, 0
        if call.kind == WAIT:
            stop_listening(state, call)
    nodes, matches = state.nodes, caller.matches or {}
    caller.matches = {key: path for key, path in matches.items() if path in nodes and not nodes[path].aside} or None


def release(state: RunState, caller: Node, paths: Iterable[str]) -> None:
    """The caller's next attempt need not make these calls. Those that may be repeated are forgotten altogether."""
    if calls := [state.nodes[path] for path in paths if path in state.nodes]:
        for call in calls:
            if call.harmless:
                stop_listening(state, call)
                forget(state, call)
        set_aside(state, caller, [call for call in calls if not call.harmless])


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

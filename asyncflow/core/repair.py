"""Mending a run: `retry` reopens what failed, `rewind` takes back a state and all that followed from it."""

from collections import defaultdict

from asyncflow.core import tree
from asyncflow.core.events import give_back, reindex
from asyncflow.core.names import show
from asyncflow.core.records import Occurrence, Retried, Rewound
from asyncflow.core.state import FAILED, OPEN, PENDING, STATE, RunState


def refusal(state: RunState, record: Retried | Rewound) -> str | None:
    """Why the run cannot be mended in this way, or None if it can."""
    if state.cancelled:
        return "it was cancelled"
    states = [node for node in state.top_level() if node.kind == STATE]
    if isinstance(record, Rewound):
        if any(node.path == record.path for node in states):
            return None
        known = ", ".join(repr(node.path) for node in states[:20])
        return f"it has no state {record.path!r} (it has {known or 'not begun'})"
    if not state.failed:
        return "none of its states has failed"
    for path in state.failed:
        if undone := tree.compensated(state, state.nodes[path]):
            return (
                f"state {show(undone.path)!r} made further calls after the failure, which may have undone "
                f"its earlier ones; use rewind({path!r}) to run it afresh"
            )
    needed = {name for node in states if node.status in (PENDING, OPEN, FAILED) for name in node.needs}
    if unknown := record.events.keys() - needed:
        return f"no unfinished state needs the event {min(unknown)!r}"
    return None


def retry(state: RunState, record: Retried) -> None:
    for name, value in record.events.items():
        source = state.first[name].source if name in state.first else ""
        state.first[name] = Occurrence(state.seq, value, source)
    for path in state.failed:
        node = state.nodes[path]
        tree.repair(state, node)
        if not record.events.keys().isdisjoint(node.needs):
            node.amended = True
    _resume(state)


def rewind(state: RunState, record: Rewound) -> None:
    undone = _downstream(state, record.path)
    for name, queue in list(state.unconsumed.items()):
        queue[:] = [occurrence for occurrence in queue if occurrence.source not in undone]
        if not queue:
            del state.unconsumed[name]
    for path in undone:
        node = state.nodes[path]
        for name, occurrence in node.took or ():
            if occurrence.source not in undone:
                give_back(state, name, occurrence)
        tree.restart(state, node)
        node.status, node.settled, node.looped, node.took = PENDING, 0, None, None
        if node.creator in undone and path != record.path:
            del state.nodes[path]
    for name, occurrence in list(state.first.items()):
        if occurrence.source in undone:
            del state.first[name]
            if name in state.unconsumed:
                state.first[name] = state.unconsumed[name][0]
    _resume(state)


def _downstream(state: RunState, start: str) -> dict[str, None]:
    followers = defaultdict(list)
    for node in state.top_level():
        sources = [state.first[name].source for name in node.needs if name in state.first]
        sources += [occurrence.source for _, occurrence in node.took or ()]
        for source in (node.creator, *sources):
            followers[source].append(node.path)
    found, queue = {start: None}, [start]
    for path in queue:
        for follower in followers[path]:
            if follower not in found:
                found[follower] = None
                queue.append(follower)
    return found


def _resume(state: RunState) -> None:
    state.repairs += 1
    reindex(state)

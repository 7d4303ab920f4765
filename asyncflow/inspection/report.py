"""Everything that is shown of one run."""

from itertools import islice

import attrs

from asyncflow.client.description import Description, StateInfo
from asyncflow.codec import Codec
from asyncflow.core.names import INPUT
from asyncflow.core.records import Failure
from asyncflow.core.state import FAILED, OPEN
from asyncflow.inspection.digest import MOST_FAILURES, Digest
from asyncflow.inspection.graph import Box, graph_of, shown
from asyncflow.stores.protocol import FINAL

_MOST_EVENTS = 20


@attrs.frozen
class Fault:
    state: str
    type: str
    message: str
    traceback: str
    outcome: str
    """Is "failed" if it stopped a top-level state, "retrying" if its task will try again, or else "handled"."""


@attrs.frozen
class Report:
    id: str
    machine: str
    status: str
    reason: str | None
    created: float
    updated: float
    events: int
    parent: str | None
    states: tuple[StateInfo, ...]
    awaited: list[str]
    """The events that something waits for and that no state is going to raise."""
    failures: list[Fault]
    graph: list[Box]
    undrawn: int
    input: str | None
    result: str | None
    progress: str | None


def _faults(digest: Digest) -> list[Fault]:
    state = digest.state
    found: list[tuple[Failure | None, str]] = [(state.nodes[path].failure, "failed") for path in state.failed]
    for path, failure in reversed(digest.failures.items()):
        node = state.nodes.get(path)
        outcome = "retrying" if node and node.status == OPEN else "handled"
        if node and node.status == FAILED and (barrier := node.parent and state.nodes[node.parent].barrier):
            outcome = "failed" if barrier.halted and not barrier.reached else outcome
        found.append((failure, outcome))
    faults: dict[str, Fault] = {}
    for each, outcome in found:
        if each and len(faults) < MOST_FAILURES:
            faults.setdefault(each.state, Fault(each.state, each.type, each.message, each.traceback, outcome))
    return list(faults.values())


def _awaited(digest: Digest) -> list[str]:
    state = digest.state
    outputs = {node.output for node in state.top_level()} if state.dependents else set()
    return list(islice((name for name in state.waiters | state.dependents if name not in outputs), _MOST_EVENTS))


def report_of(digest: Digest, description: Description, result: str | None, codec: Codec, now: float) -> Report:
    state = digest.state
    graph, undrawn = graph_of(digest, codec, now)
    given = state.first[INPUT].value if INPUT in state.first else None
    return Report(
        description.id,
        description.machine,
        description.status,
        description.reason,
        description.created.timestamp(),
        description.updated.timestamp(),
        state.seq,
        state.parent,
        description.states,
        [] if description.status in FINAL else _awaited(digest),
        _faults(digest),
        graph,
        undrawn,
        shown(given, codec) if given else None,
        result,
        shown(digest.progress, codec) if digest.progress else None,
    )

"""A run's state, folded from its history, with what the fold forgets and a reader wants.

That is when things happened, the steps of states that have ended, and failures that the run got over.
Nothing beneath a fork is kept: its barrier has the counts.
"""

from array import array
from bisect import bisect_right
from typing import TypeVar

from asyncflow.core import records as r
from asyncflow.core.fold import apply
from asyncflow.core.names import BRANCH, root_of, show
from asyncflow.core.state import CHILD, Agenda, Node, RunState
from asyncflow.history.reader import Reader

MOST_STATES = 200
MOST_STEPS = 20
MOST_FAILURES = 10

T = TypeVar("T")


def _keep_newest(kept: dict[str, T], key: str, value: T, most: int) -> str | None:
    """Gives the key that had to make room, if any."""
    kept.pop(key, None)
    kept[key] = value
    if len(kept) <= most:
        return None
    del kept[oldest := next(iter(kept))]
    return oldest


class Digest:
    def __init__(self, state: RunState) -> None:
        self.state = state
        self.failures: dict[str, r.Failure] = {}
        """The latest, by the path where each arose."""
        self.sizes: dict[str, int | None] = {}
        """How many items each fork was given, where its source could tell."""
        self.progress: bytes | None = None
        self._steps: dict[str, dict[str, Node]] = {}
        self._starts, self._times = array("q"), array("d")
        for node in state.nodes.values():
            if node.parent:
                self._note_step(node)

    async def catch_up(self, reader: Reader, last: int) -> None:
        state = self.state
        while state.seq < last:
            span = await reader.span(state.seq + 1)
            self._starts.append(span.seq)
            self._times.append(span.time)
            for record in span.records[state.seq + 1 - span.seq : last + 1 - span.seq]:
                apply(state, record)
                self._note(record)
            state.agenda = Agenda()

    def _note(self, record: r.Record) -> None:
        if type(record) is r.Done or type(record) is r.Returned:
            self.failures.pop(record.path, None)
        elif isinstance(record, r.Opening):
            if self._note_step(self.state.nodes[record.path]) and isinstance(record, r.Forked):
                self.sizes[record.path] = record.size
        elif isinstance(record, r.Failed | r.Retrying):
            node = self.state.nodes.get(record.path)
            if record.failure.state == show(record.path) or (node and node.kind == CHILD):
                _keep_newest(self.failures, record.path, record.failure, MOST_FAILURES)
        elif isinstance(record, r.Retried | r.Rewound):
            self.failures.clear()
        elif isinstance(record, r.Reported):
            self.progress = record.value

    def _note_step(self, node: Node) -> bool:
        root = root_of(node.path)
        if BRANCH in node.path or (root not in self._steps and len(self._steps) >= MOST_STATES):
            return False
        if dropped := _keep_newest(self._steps.setdefault(root, {}), node.path, node, MOST_STEPS):
            self.sizes.pop(dropped, None)
        return True

    def steps(self, top: Node) -> list[Node]:
        """The latest calls, forks, waits and children of a top-level state, since it last began afresh."""
        return [node for node in self._steps.get(top.path, {}).values() if node.added > top.round]

    def all_steps(self) -> list[Node]:
        nodes = self.state.nodes
        return [step for root in self._steps if root in nodes for step in self.steps(nodes[root])]

    def time(self, seq: int) -> float | None:
        """When an event was committed. None for one before the checkpoint that this began from."""
        index = bisect_right(self._starts, seq)
        return self._times[index - 1] if index else None

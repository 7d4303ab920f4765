"""Plays a random run against the core, making at each turn one of the records that a runtime could."""

import itertools
import random

from asyncflow.core import names
from asyncflow.core import records as r
from asyncflow.core.events import matches
from asyncflow.core.fold import apply
from asyncflow.core.repair import refusal
from asyncflow.core.state import BRANCH, CHILD, FAILED, JOIN, OPEN, STATE, WAIT, RunState
from asyncflow.core.verdict import verdict

EVENTS = ("red", "green", "blue")
FAILURE = r.Failure("Error", "it broke", "", "somewhere")
_GROWING_TURNS = 80


class Player:
    """With `upsets`, there are also quorums, identities, failed states, cancels, retries and rewinds."""

    def __init__(self, seed, upsets):
        self._random, self._upsets, self._numbers = random.Random(seed), upsets, itertools.count()
        self.state = RunState()
        self._events = [names.INPUT, *EVENTS]

    def play(self):
        """Yields each record once it has been applied, and ends when the run can."""
        for record in self._records():
            apply(self.state, record)
            yield record

    def _records(self):
        state = self.state
        yield r.Started("machine", b"0", True, "nonce")
        graph = [self._new_state() for _ in range(self._random.randint(1, 6))]
        self._random.shuffle(graph)
        yield r.Declared(tuple(graph), None)
        while True:
            yield from matches(state)
            if self._upsets and self._is_growing and self._chance(0.3 if verdict(state) else 0.04):
                yield from self._upset()
            elif not state.active or self._chance(0.05):
                unraised = [event for event in EVENTS if event not in state.first]
                if not (state.active or unraised):
                    return
                yield r.Signalled(self._random.choice(unraised or EVENTS), self._value())
            else:
                yield from self._move(self._random.choice([n for n in state.nodes.values() if self._can_move(n)]))

    @property
    def _is_growing(self):
        return self.state.seq < _GROWING_TURNS

    def _chance(self, probability):
        return self._random.random() < probability

    def _value(self):
        return str(next(self._numbers)).encode()

    def _new_state(self):
        needs = tuple(self._random.choices(self._events, k=self._random.randint(0, 3)))
        self._events.append(name := f"state{next(self._numbers)}")
        return name, needs

    def _can_move(self, node):
        return node.status == OPEN and (not node.parent or self._can_move(self.state.nodes[node.parent]))

    def _upset(self):
        states = [node.path for node in self.state.top_level() if node.kind == STATE]
        repairs = [r.Retried(), r.Retried({"red": self._value()}), r.Rewound(self._random.choice(states))]
        if self._chance(0.15):
            yield r.Cancelled(self._chance(0.3))
        elif refusal(self.state, record := self._random.choice(repairs)) is None:
            yield record

    def _move(self, node):
        unfinished = [child for child in self.state.children(node) if child.status == OPEN]
        if node.kind == WAIT:
            yield r.Woke(node.path)
        elif node.kind == CHILD:
            ends = [r.Returned(node.path, {}, True), r.Failed(node.path, FAILURE)]
            yield r.Stopped(node.path) if node.cancelled else self._random.choice(ends)
        elif node.kind == JOIN:
            yield from self._move_join(node, unfinished)
        elif node.cancelled and not node.interrupted:
            yield from () if unfinished else [r.Interrupted(node.path)]
        elif self._is_growing and self._chance(0.55):
            yield self._call(node)
        elif not unfinished:
            yield self._end(node)
        elif self._upsets and self._chance(0.2):
            calls = [child for child in self.state.children(node) if not child.abandoned]
            yield from [r.Abandoned(self._random.choice(calls).path)] if calls else ()

    def _call(self, node):
        path, random = f"{node.path}{names.CALL}{next(self._numbers)}", self._random
        quorum = random.choice((None, None, 2)) if self._upsets else None
        calls = [
            r.Called(path, "task", (self._value(),)),
            r.Forked(path, "task", (), self._chance(0.5), quorum),
            r.Waiting(path, tuple(random.sample(self._events, 2)), 1.0, self._chance(0.2)),
            r.Spawned(path, "machine", (b"0",), None),
        ]
        return random.choices(calls, (3, 3, 2, 1))[0]

    def _move_join(self, node, unfinished):
        barrier = node.barrier
        if not (node.cancelled or barrier.halted or (barrier.exhausted and not barrier.queue)):
            items = [] if barrier.exhausted else [self._value() for _ in range(self._random.randint(0, 3))]
            yield r.Pulled(node.path, items, self._chance(0.6), self._random.randint(0, len(barrier.queue)))
        elif unfinished:
            return
        elif node.cancelled:
            yield r.Stopped(node.path)
        elif barrier.reached or not (barrier.failed or barrier.quorum):
            yield r.Done(node.path, b"null")
        else:
            yield r.Failed(node.path, FAILURE)

    def _end(self, node):
        children, path = self.state.children(node), node.path
        reopen = tuple(child.path for child in children if child.abandoned)
        if node.cancelled:
            return r.Stopped(path)
        if self._chance(0.2) and (self._upsets or node.kind != STATE):
            causes = tuple(child.path for child in children if child.status == FAILED and not child.abandoned)
            return r.Failed(path, FAILURE, reopen, causes, self._chance(0.1))
        if self._is_growing and self._chance(0.2):
            return (
                r.Retrying(path, FAILURE, 1.0, reopen)
                if self._chance(0.5)
                else r.Looped(path, (), None, self._growth(node))
            )
        if node.kind == STATE and self._chance(0.15):
            return r.Skipped(path)
        return r.Done(path, self._value(), self._growth(node))

    def _growth(self, node):
        if self.state.seq > 2 * _GROWING_TURNS or self._chance(0.5):
            return None
        growth = r.Growth()
        if self._chance(0.3):
            name, needs = self._new_state()
            growth.states.append(r.AddState(name, "task", (), needs, name))
        if self._chance(0.3):
            growth.emits.append((self._random.choice(EVENTS), self._value()))
        if node.kind == BRANCH or names.BRANCH in node.path:
            identities = (None, b"a", b"b") if self._upsets else (None,)
            for identity in self._random.choices(identities, k=self._random.randint(0, 2)):
                growth.branches.append(r.AddBranch("task", (self._value(),), identity))
        return growth

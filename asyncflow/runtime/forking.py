"""A fork as its caller sees it: a list to await, or results to iterate.

Results are held only until they are handed over. On a rerun they are read back from the history.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import weakref
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterator, MappingView, Sequence
from types import NoneType
from typing import Any

from asyncflow.core import records as r
from asyncflow.core.barrier import count, noted
from asyncflow.core.names import FORK, branch_place, show
from asyncflow.core.state import DONE, FAILED, JOIN, OPEN, STOPPED, Node
from asyncflow.errors import EncodingError, UsageError
from asyncflow.logs import about, log
from asyncflow.machine.context import Call
from asyncflow.machine.fork import Fork
from asyncflow.machine.signature import Signature
from asyncflow.runtime import items
from asyncflow.runtime.calls import Calls
from asyncflow.runtime.join import Consumer, Join
from asyncflow.runtime.turns import Waiter

_HELD_BYTES = 8 << 20
"""Results that wait for a slow consumer are kept up to this much. The rest are read back."""
_TURN = 5000

Outcome = r.Done | r.Failed


class Forking:
    _begun = False
    error: BaseException | None = None
    join: Join | None = None
    _rest: Iterator[Any] | None = None
    order: list[int] | None = None
    """For each branch, the place of its item in today's list, if that is in another order than the recorded one."""
    node: Node

    def __init__(self, calls: Calls, fork: Fork[Any], key: str | None) -> None:
        self.calls, self.run, self._fork = calls, calls.run, fork
        signature = self.signature = calls.run.plan.signature(fork.task)
        signature.check(1 + len(fork.shared))
        shared = signature.encode(fork.shared, 1)
        self._unordered = isinstance(fork.items, set | frozenset)
        if isinstance(fork.items, set | frozenset):
            fork.items = sorted(fork.items, key=self._set_order(fork.items))
        elif isinstance(fork.items, list | dict | deque | MappingView):
            fork.items = list(fork.items)  # what the caller does to it from now on is no matter
        size = len(fork.items) if isinstance(fork.items, list | tuple | range) and fork.identity is None else None
        path = calls.reserve(FORK + signature.name, key)
        calls.promise(path, None)
        self._forked = r.Forked(
            path, signature.name, shared, fork.return_exceptions, fork.quorum, size, fork.task.harmless
        )
        self._compare = key is None

    def _set_order(self, items: Any) -> Any:
        natural = {type(item) for item in items} in ({int}, {str})
        return None if natural else self.run.host.codec.loose

    async def open(self, as_list: bool) -> Node:
        if self._begun:
            raise UsageError(f"state {self.calls.scope.state!r} used one fork twice; keep its result instead")
        self._begun = True
        calls, run, forked = self.calls, self.run, self._forked
        node = await calls.enter(forked, JOIN, self._has_recorded_items)
        if node is None:
            if as_list and self._unordered and self.signature.result.annotation not in (None, NoneType):
                raise UsageError(
                    f"state {calls.scope.state!r} awaits a fork of {forked.task!r} over a set, whose results could "
                    f"not be paired with its items; pass sorted(items), or loop over the fork with `async for`"
                )
            run.write(forked)
            node = run.state.nodes[forked.path]
        else:
            assert node.barrier is not None
            if (node.barrier.tolerant, node.barrier.quorum) != (forked.tolerant, forked.quorum):
                raise run.mismatch(node.path, "its return_exceptions or quorum is not the one that was recorded")
            if self._compare:
                stored = node.args if node.args is not None else (await run.recall(node.added, r.Forked)).args
                calls.check(node, r.Called("", "", stored), (forked.args, ()), self.signature, 1)
            if node.status == OPEN and node.repaired and calls.scope.is_corrected():
                run.write(r.Amended(node.path, node.args))  # so that its source is read again
            await self._compare_items(node)
        self.node = node
        return node

    def _as_sequence(self) -> Sequence[Any] | None:
        given = self._fork.items
        return given if isinstance(given, list | tuple | range) and self._fork.identity is None else None

    async def _has_recorded_items(self, node: Node) -> bool:
        """Only a list can be looked at without using it up."""
        assert node.barrier is not None
        listed = self._as_sequence()
        return listed is None or await items.line_up(self.run, node.barrier, self.signature.form(0), listed) is not None

    async def _compare_items(self, node: Node) -> None:
        """A source that the join will read no further is read here instead."""
        fork, barrier, form, listed = self._fork, node.barrier, self.signature.form(0), self._as_sequence()
        assert barrier is not None
        if fork.identity is not None or isinstance(fork.items, AsyncIterable):
            return
        if node.status == OPEN and not (barrier.exhausted or node.cancelled):
            if node.matched and listed and (order := await items.line_up(self.run, barrier, form, listed)):
                self.order, fork.items = order, [listed[place] for place in order]
            return
        difference = await items.read_again(self.run, barrier, form, fork.items)
        if difference is None and isinstance(fork.items, Iterator):
            self._rest = fork.items
        if difference is not None and listed is not None and (barrier.exhausted or node.matched):
            self.order = await items.line_up(self.run, barrier, form, listed)
        if difference is not None and self.order is None:
            message = "run %r: the fork %r keeps its recorded results, though %s"
            log.warning(message, self.run.id, show(node.path), difference, extra=about(self.run.id, show(node.parent)))

    def start(self, consumer: Consumer) -> None:
        self.join = Join(self.calls, self.node, self._fork, consumer, self._rest)
        self.join.start()

    def failed_to_read(self, error: BaseException) -> None:
        self.error = error

    def _signature_of(self, outcome: Outcome) -> Signature:
        if not outcome.task:
            return self.signature
        signature = self.run.plan.find(outcome.task)
        if signature is None:
            raise self.run.block(self.run.plan.lacks(outcome.task))
        return signature

    def value(self, outcome: Outcome, streamed: bool = False) -> Any:
        signature = self._signature_of(outcome)
        if isinstance(outcome, r.Done):
            return self.calls.value(self.node, signature, outcome)
        error = self.calls.failure(outcome.path, outcome.failure, signature.task.raises, streamed)
        if isinstance(error, asyncio.CancelledError):
            raise error
        return error

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error
        if self.node.status == FAILED and self.node.barrier and (failure := self.node.failure):
            failed = self.node.barrier.failed
            task = self.run.state.nodes[failed[0]].task if failed else ""
            raises = self._signature_of(r.Failed("", failure, task=task)).task.raises
            raise self.calls.failure(self.node.path, failure, raises)

    def gather(self) -> Call:
        return Gathering(self).gather()

    def stream(self) -> AsyncIterator[Any]:
        streaming = Streaming(self)
        results = streaming.stream()
        # asyncio closes a dropped generator some turns later, and the run must not park before that.
        streaming.watch = weakref.ref(results, lambda _: streaming.dropped())
        return results


class Gathering:
    def __init__(self, forking: Forking) -> None:
        self._forking = forking
        self.failed_to_read = forking.failed_to_read
        self._outcomes: tuple[list[bytes | Outcome | None], ...] = [], []
        """Those of the source's items and those of added branches, each by number."""

    def took(self, seq: int, outcome: Outcome) -> None:
        added, number = branch_place(outcome.path)
        outcomes = self._outcomes[added]
        if number >= len(outcomes):
            outcomes += [None] * (number + 1 - len(outcomes))
        outcomes[number] = outcome.value if type(outcome) is r.Done and not outcome.task else outcome

    def backlog(self) -> int:
        return 0

    async def gather(self) -> list[Any]:
        forking, calls = self._forking, self._forking.calls
        node = await forking.open(as_list=True)
        assert node.barrier is not None
        load = functools.partial(self._collect, node.barrier.outcomes, count(node.barrier.outcomes))
        calls.resume(node, functools.partial(forking.start, self))
        results: list[Any] = await calls.outcome(node, calls.expect(node, load))
        forking.raise_if_failed()
        return results

    async def _collect(self, places: bytearray, earlier: int, _: object) -> list[Any]:
        forking, run = self._forking, self._forking.run
        if forking.node.status != DONE:
            return []
        for index in range(earlier):
            seq = noted(places, index)
            self.took(seq, run.reader.peek(seq) or await run.recall(seq))  # type: ignore[arg-type]
        (outcomes, added), decode = self._outcomes, forking.signature.result.decode
        if forking.order is not None:
            placed = dict(zip(forking.order, outcomes, strict=False))
            outcomes[:] = [placed.get(place) for place in range(len(forking.order))]
        outcomes += added
        added.clear()
        outcomes.reverse()  # so that each is freed as it is decoded
        results: list[Any] = []
        try:
            while outcomes:
                for _ in range(min(len(outcomes), _TURN)):
                    if (each := outcomes.pop()) is not None:
                        results.append(decode(each) if isinstance(each, bytes) else forking.value(each))
                if outcomes:
                    await asyncio.sleep(0)
        except EncodingError as error:
            raise run.stale(forking.node.path, error) from None
        return results


class Streaming:
    _waiter: Waiter | None = None
    _next = _bytes = 0
    _open = _asking = False
    _stop_at: int | None = None
    watch: object = None

    def __init__(self, forking: Forking) -> None:
        self._forking, self._calls, self._run = forking, forking.calls, forking.run
        self.failed_to_read = forking.failed_to_read
        self._held: dict[int, Outcome] = {}

    def took(self, seq: int, outcome: Outcome) -> None:
        if self._bytes < _HELD_BYTES:
            self._held[seq] = outcome
            self._bytes += len(getattr(outcome, "value", ""))
        self._run.after(self._feed)

    def backlog(self) -> int:
        return count(self._places) - self._next

    def dropped(self) -> None:
        if self._open:
            self._calls.leaving.add(self)

    async def stream(self) -> AsyncIterator[Any]:
        forking, calls, turns = self._forking, self._calls, self._calls.turns
        node = await forking.open(as_list=False)
        assert node.barrier is not None
        self._places = node.barrier.outcomes
        recorded = count(self._places)
        if node.abandoned and node.barrier.left_at is not None:
            self._stop_at, asking = node.barrier.left_at
            recorded = self._stop_at + asking
        calls.cursors[node.path] = lambda: (self._next, self._asking)
        turns.ask(node.path)
        calls.resume(node, self._start)
        self._open = True
        try:
            while (outcome := self._at_hand() or await self._wait()) is not None:
                self._next += 1
                if forking.join is not None:
                    forking.join.step_soon()
                if self._next < recorded and turns.waiting:
                    turns.anticipate(node.path, self._upcoming() or node.added)
                yield forking.value(outcome, streamed=True)
            forking.raise_if_failed()
        except GeneratorExit:
            turns.ask(node.path)
            if not calls.scope.closed:
                calls.abandon(node)
            raise
        finally:
            self._open, self.watch = False, None
            calls.leaving.discard(self)
            calls.cursors.pop(node.path, None)

    def _start(self) -> None:
        self._calls.live[self._forking.node.path] = self._feed
        self._forking.start(self)

    def _upcoming(self) -> int | None:
        """Where the next result is, once it is durable."""
        if self._next == self._stop_at:
            return None
        if self._next < count(self._places) and (seq := noted(self._places, self._next)) <= self._run.stored:
            return seq
        return None

    def _fetch(self, seq: int) -> Any:
        if (outcome := self._held.pop(seq, None)) is None:
            return self._run.reader.peek(seq)
        self._bytes -= len(getattr(outcome, "value", ""))
        return outcome

    def _at_hand(self) -> Outcome | None:
        if self._run.fenced or self._calls.scope.closed:
            raise asyncio.CancelledError
        seq = self._upcoming()
        return self._fetch(seq) if seq is not None and self._calls.turns.is_alone() else None

    async def _wait(self) -> Outcome | None:
        calls, node = self._calls, self._forking.node
        self._waiter = calls.turns.expect(node.path, node.added)
        self._feed()
        if calls.scope.node.cancelled:
            calls.scope.on_cancel()
        self._run.check_idle_soon()
        self._asking = True
        outcome: Outcome | None = await calls.outcome(node, self._waiter)
        self._asking = False
        return outcome

    def _feed(self) -> None:
        calls, node, waiter = self._calls, self._forking.node, self._waiter
        if waiter is None or waiter.offered or waiter.future.done():
            return
        if (seq := self._upcoming()) is not None:
            if (outcome := self._fetch(seq)) is None:
                waiter.load = lambda _: self._run.recall(seq)
            calls.turns.offer(waiter, seq, outcome)
        elif self._next == self._stop_at:
            calls.turns.defer(functools.partial(contextvars.copy_context().run, self._go_further))
        elif self._next < count(self._places) or node.path in calls.live:
            pass
        elif node.status in (DONE, FAILED) or self._forking.error is not None:
            calls.turns.offer(waiter, node.settled or self._run.stored, None)
        elif node.abandoned:
            calls.turns.defer(functools.partial(contextvars.copy_context().run, self._reopen, waiter))

    def _go_further(self) -> None:
        """Nothing recorded has stopped the loop where it stopped before."""
        self._stop_at = None
        self._feed()

    def _reopen(self, waiter: Waiter) -> None:
        """An earlier attempt left the loop here, and this one wants more."""
        node = self._forking.node
        if not waiter.future.done() and node.status == STOPPED and not self._calls.scope.node.cancelled:
            self._run.write(r.Reopened(node.path))
            self._calls.launch(node, self._start)

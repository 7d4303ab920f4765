"""Every delay in a run, on one heap with one alarm: deadlines, pauses between attempts, and a delayed start."""

from __future__ import annotations

import asyncio
import functools
from heapq import heapify, heappop, heappush
from typing import TYPE_CHECKING

from asyncflow.core.records import Woke
from asyncflow.core.state import OPEN, WAIT, Node
from asyncflow.runtime.alarm import MovableAlarm
from asyncflow.waiting import resolve

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident

_START = ""


class Timers:
    """An entry that stops mattering is not removed until it reaches the top, or the heap has doubled."""

    _tidy_at = 64

    def __init__(self, run: Resident) -> None:
        self._run, self._clock = run, run.host.clock
        self._alarm = MovableAlarm(self._clock, functools.partial(run.host.ring, run))
        self._heap: list[tuple[float, int, str]] = []
        self._gated: list[str] = []
        self.naps: dict[str, asyncio.Future[None]] = {}

    def arm(self, node: Node) -> None:
        assert node.due is not None
        self._add(node.due, node.added, node.path)

    def gate(self, path: str, until: float) -> None:
        """Hold a state back until its run's delayed start."""
        self._gated.append(path)
        self._add(until, 0, _START)

    async def nap(self, node: Node) -> None:
        """Sleep until the node's next attempt or round is due, or for good if the runtime is stopping."""
        run = self._run
        future = self.naps[node.path] = run.host.loop.create_future()
        if node.due is not None and node.due > self._clock.time():
            self.arm(node)
        elif run.host.draining:
            run.held_back = True
        else:
            resolve(future)
        run.check_idle_soon()
        try:
            await future
        finally:
            self.naps.pop(node.path, None)

    def expire(self, now: float) -> None:
        run = self._run
        while not run.fenced and (due := self.earliest()) is not None and due <= now:
            path = heappop(self._heap)[2]
            run.rouse()
            if path == _START:
                gated, self._gated = self._gated, []
                run.fire(gated)
            elif path in self.naps:
                resolve(self.naps.pop(path))
            else:
                run.wake(Woke(path))
            run.flush()
        self.wind()

    def _is_set(self, due: float, path: str) -> bool:
        if path == _START:
            return bool(self._gated)
        node = self._run.state.nodes.get(path)
        return node is not None and node.status == OPEN and node.due == due and (node.kind == WAIT or path in self.naps)

    def _add(self, due: float, order: int, path: str) -> None:
        if len(self._heap) > self._tidy_at:
            self._heap = [entry for entry in self._heap if self._is_set(entry[0], entry[2])]
            heapify(self._heap)
            self._tidy_at = 2 * len(self._heap) + 64
        heappush(self._heap, (due, order, path))
        self.wind()

    def earliest(self) -> float | None:
        while self._heap and not self._is_set(self._heap[0][0], self._heap[0][2]):
            heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def wind(self) -> None:
        """Set the alarm for the earliest entry, or clear it if the run is fenced."""
        self._alarm.move(None if self._run.fenced else self.earliest())

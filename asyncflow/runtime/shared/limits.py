"""A task's `limit` and `rate`, across all the runs of a runtime.

Each value of `per` has a queue of its own, and those who wait in it hold no slot, so one busy key
never starves the others.
"""

import asyncio
import functools

from asyncflow.clock import Clock
from asyncflow.waiting import Slots, resolve

_SLOP = 0.005
"""A start that is this late keeps its place in the rhythm, so the loop's coarse timers do not lower the rate."""


class Gate:
    def __init__(self, limit: int | None, rate: float | None, clock: Clock) -> None:
        self._places = None if limit is None else Slots(limit)
        self._gap = None if rate is None else 1 / rate
        self._clock, self._turnstile = clock, Slots(1)
        self._next_start = 0.0
        self._users = 0

    @property
    def is_unused(self) -> bool:
        return not self._users and self._next_start <= self._clock.time()

    @property
    def is_full(self) -> bool:
        return (self._places is not None and not self._places.free) or self._next_start > self._clock.time()

    async def enter(self) -> None:
        self._users += 1
        placed = False
        try:
            if self._places is not None:
                await self._places.acquire()
                placed = True
            if self._gap is not None:
                await self._keep_pace(self._gap)
        except BaseException:
            self.leave(placed)
            raise

    def leave(self, placed: bool = True) -> None:
        self._users -= 1
        if placed and self._places is not None:
            self._places.release()

    async def _keep_pace(self, gap: float) -> None:
        async with self._turnstile:
            while (now := self._clock.time()) < self._next_start <= now + 2 * gap:
                rung = asyncio.get_running_loop().create_future()
                alarm = self._clock.call_at(self._next_start, functools.partial(resolve, rung))
                try:
                    await rung
                finally:
                    alarm.cancel()
            self._next_start = (self._next_start if 0 <= now - self._next_start < _SLOP else now) + gap


class Gates:
    def __init__(self, clock: Clock, enforced: bool) -> None:
        self._clock, self._enforced = clock, enforced
        self._gates: dict[tuple[object, bytes], Gate] = {}
        self._tidy_at = 64

    def of(self, task: object, key: bytes, limit: int | None, rate: float | None) -> Gate:
        if (task, key) not in self._gates:
            if len(self._gates) > self._tidy_at:
                self._gates = {name: gate for name, gate in self._gates.items() if not gate.is_unused}
                self._tidy_at = 2 * len(self._gates) + 64
            self._gates[task, key] = Gate(limit, rate, self._clock) if self._enforced else Gate(None, None, self._clock)
        return self._gates[task, key]

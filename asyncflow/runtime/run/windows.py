"""How the forks at one depth of a run divide a bounded number of branches, where they have no `limit`.

- A few forks get a whole window each, since branches begun one at a time cost several times as much.
- The others share one window, and each may always have one branch, so no fork can starve another.
- While a favoured fork is wide enough to keep the loop busy, the others are served every so many turns of the
  loop. That is seldom when turns are long, and next to no delay when the loop has time to spare.
"""

import asyncio
from collections import deque
from typing import Protocol

_FAVOURED = 2
_SMALL_SHARE = 16
_TURNS = 64


class Windowed(Protocol):
    def is_wide(self) -> bool: ...
    def widen(self) -> bool: ...
    def schedule_step(self) -> None: ...


class ForkWindows:
    def __init__(self, loop: asyncio.AbstractEventLoop, window: int) -> None:
        self._loop, self._window = loop, window
        self._joins: dict[Windowed, None] = {}
        self._favoured: set[Windowed] = set()
        self._put_off: deque[Windowed] = deque()
        self._counting = False

    def enter(self, join: Windowed) -> None:
        self._joins[join] = None

    def leave(self, join: Windowed) -> None:
        del self._joins[join]
        self._favoured.discard(join)

    def favour_if_free(self, join: Windowed) -> None:
        if len(self._favoured) < _FAVOURED:
            self._favoured.add(join)

    def width(self, join: Windowed) -> int:
        return self._window if join in self._favoured else max(1, self._window // len(self._joins))

    def widen(self) -> bool:
        """For a run whose branches all wait, perhaps for one that has yet to begin. Gives whether any more will."""
        return any([join.widen() for join in self._joins])

    def schedule(self, join: Windowed) -> None:
        """Have the join take its next step: at once, or later if it can wait."""
        if (
            len(self._joins) * _SMALL_SHARE < self._window
            or join in self._favoured
            or not any([each.is_wide() for each in self._favoured])
        ):
            join.schedule_step()
            return
        self._put_off.append(join)
        if not self._counting:
            self._counting = True
            self._loop.call_soon(self._count_down, _TURNS)

    def _count_down(self, turns: int) -> None:
        vacancies = _FAVOURED - len(self._favoured)
        for _ in range(min(vacancies, len(self._put_off)) if turns else len(self._put_off)):
            self._put_off.popleft().schedule_step()
        if counting := bool(self._put_off):
            self._loop.call_soon(self._count_down, turns - 1)
        self._counting = counting

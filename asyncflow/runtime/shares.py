"""How the forks at one depth of a run divide a bounded number of branches, where they have no `limit`.

- A few forks get a whole window each, since branches begun one at a time cost several times as much.
- The others share one window, and each may always have one branch, so no fork can starve another.
- While a favoured fork is wide enough to keep the loop busy, the others are served every so many turns of the
  loop. That is seldom when turns are long, and next to no delay when the loop has time to spare.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncflow.runtime.host import Host
    from asyncflow.runtime.join import Join

_FAVOURED = 2
_SMALL_SHARE = 16
_WIDE = 100
_TURNS = 64


class Shares:
    def __init__(self, host: Host) -> None:
        self._loop, self._window = host.loop, host.window
        self._joins = 0
        self._favoured: set[Join] = set()
        self._put_off: deque[Join] = deque()
        self._counting = False

    def enter(self) -> None:
        self._joins += 1

    def leave(self, join: Join) -> None:
        self._joins -= 1
        self._favoured.discard(join)

    def width(self, join: Join) -> int:
        if len(self._favoured) < _FAVOURED:
            self._favoured.add(join)
        return self._window if join in self._favoured else max(1, self._window // self._joins)

    def puts_off(self, join: Join) -> bool:
        """Whether the join's next step can wait. If so, it is taken later from here."""
        if self._joins * _SMALL_SHARE < self._window or join in self._favoured or not self._is_busy():
            return False
        self._put_off.append(join)
        if not self._counting:
            self._counting = True
            self._loop.call_soon(self._count_down, _TURNS)
        return True

    def _is_busy(self) -> bool:
        return any([join.barrier.pulled + join.barrier.admitted >= _WIDE for join in self._favoured])

    def _count_down(self, turns: int) -> None:
        vacancies = _FAVOURED - len(self._favoured)
        for _ in range(min(vacancies, len(self._put_off)) if turns else len(self._put_off)):
            self._put_off.popleft().schedule_step()
        if counting := bool(self._put_off):
            self._loop.call_soon(self._count_down, turns - 1)
        self._counting = counting

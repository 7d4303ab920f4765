"""How soon a worker acts on the store's hints.

Every commit of a busy fleet hints to all. Polls for hints that keep coming to nothing are therefore spaced out, which
leaves the processors and the database to the workers that have the work.
"""

import asyncio
import contextvars
from collections.abc import Callable

_FREE = 3
"""So many in a row may come to nothing at no cost."""
_STEP_SECONDS, _MOST_SECONDS = 0.002, 0.016


class Heeding:
    _in_vain = 0
    _last = 0.0
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, loop: asyncio.AbstractEventLoop, poll_soon: Callable[[], None]) -> None:
        self._loop, self._poll_soon = loop, poll_soon

    def hint(self) -> None:
        if self._timer is None:
            due = self._last + min((self._in_vain - _FREE) * _STEP_SECONDS, _MOST_SECONDS)
            if self._in_vain > _FREE and due > self._loop.time():
                self._timer = self._loop.call_at(due, self._heed, context=contextvars.Context())
            else:
                self._heed()

    def _heed(self) -> None:
        self._timer, self._last = None, self._loop.time()
        self._in_vain += 1
        self._poll_soon()

    def found_work(self) -> None:
        self._in_vain = 0

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

"""One alarm on a clock, which can be moved. Its timer is the runtime's own, whichever state sets it."""

from collections.abc import Callable
from contextvars import Context

from asyncflow.clock import Alarm, Clock


class MovableAlarm:
    def __init__(self, clock: Clock, ring: Callable[[], None]) -> None:
        self._clock, self._ring = clock, ring
        self._set: Alarm | None = None
        self.at: float | None = None

    def move(self, to: float | None) -> None:
        """None clears it."""
        if to != self.at:
            if self._set is not None:
                self._set.cancel()
            self._set, self.at = None if to is None else Context().run(self._clock.call_at, to, self._rang), to

    def _rang(self) -> None:
        self._set = self.at = None
        self._ring()

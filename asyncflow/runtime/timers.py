"""A run's deadlines and pauses, on one heap with one alarm."""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush

from asyncflow.clock import Alarm, Clock


class Timers:
    """Entries are not removed when they stop mattering; `is_set` says whether one still does."""

    _alarm: Alarm | None = None
    _alarm_at: float | None = None
    _tidy_at = 64

    def __init__(self, clock: Clock, is_set: Callable[[float, str], bool], ring: Callable[[], None]) -> None:
        self._clock, self._is_set, self._ring = clock, is_set, ring
        self._heap: list[tuple[float, int, str]] = []

    def add(self, due: float, order: int, path: str) -> None:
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

    def expired(self, now: float) -> Iterator[str]:
        while (due := self.earliest()) is not None and due <= now:
            yield heappop(self._heap)[2]

    def wind(self) -> None:
        if (due := self.earliest()) != self._alarm_at:
            self.stop()
            if due is not None:
                self._alarm, self._alarm_at = self._clock.call_at(due, self._rang), due

    def stop(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._alarm_at = None

    def _rang(self) -> None:
        self._alarm = self._alarm_at = None
        self._ring()

"""Keeping a fork close to its commits.

A crash repeats the branches whose outcomes await their commit, so no more begin while those are too many or too old.
"""

from collections import deque

_MOST = 2000
_WINDOWS = 16
_LEAST = 256
_SECONDS = 0.25


class Pace:
    def __init__(self, limit: int | None) -> None:
        self._most = min(max(_WINDOWS * (limit or _MOST), _LEAST), _MOST)
        self._committed = 0
        self._marks: deque[tuple[int, int, float]] = deque()
        """At each look that followed the end of branches: the last record, how many had ended, and the time."""

    def note(self, ended: int, last: int, stored: int, now: float) -> None:
        """`ended` branches have ended by the record `last`, and the store has got as far as `stored`."""
        marks = self._marks
        if ended > (marks[-1][1] if marks else self._committed):
            marks.append((last, ended, now))
        while marks and marks[0][0] <= stored:
            self._committed = marks.popleft()[1]

    def is_ahead(self, now: float) -> bool:
        marks = self._marks
        return bool(marks) and (marks[-1][1] - self._committed >= self._most or now - marks[0][2] > _SECONDS)

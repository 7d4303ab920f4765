"""Which of a run's large records are worth comparing with earlier ones.

Comparing costs up to half of what storing does, so a run whose values are unrelated is looked at only now and then.
Each order of size has its own count, or a fork's many results would draw attention from a long list.
"""

_UNWATCHED_BYTES = 8 << 10
"""A run that stores no more in large records has little to save."""
_LOOKS, _PERIOD = 4, 256
"""Of every `_PERIOD` records that repeat nothing, so many in a row are looked at."""
_LOOKS_AFTER_A_FIND = 32
_GLIMPSES = 128


class Attention:
    def __init__(self) -> None:
        self._unwatched = _UNWATCHED_BYTES
        self._since_find: dict[int, int] = {}
        self._glimpses: set[bytes] = set()
        """A little of each of the latest records. Calls with one document, or with a growing list, begin alike."""
        self.was_familiar = False
        """Whether the last record began like an earlier one."""

    def resume(self) -> None:
        """The run has stored large records before."""
        self._unwatched = 0

    def is_drawn_by(self, record: bytes) -> bool:
        if self._unwatched > 0:
            self._unwatched -= len(record)
            if self._unwatched > 0:
                return False
        order, glimpse, glimpses = _order(record), record[900:964], self._glimpses
        count = self._since_find.get(order, 0)
        self.was_familiar = glimpse in glimpses
        if self.was_familiar:
            count = min(count, 0)
        elif len(glimpses) == _GLIMPSES:
            glimpses.clear()
        glimpses.add(glimpse)
        self._since_find[order] = count + 1
        return count < 0 or count % _PERIOD < _LOOKS

    def reward(self, record: bytes) -> None:
        """A good part of it was found."""
        self._since_find[_order(record)] = -_LOOKS_AFTER_A_FIND


def _order(record: bytes) -> int:
    return len(record).bit_length() // 2

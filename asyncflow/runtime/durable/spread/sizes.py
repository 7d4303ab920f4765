"""How many of a task's branches go in a chunk, and how many chunks may be out.

The first few go singly, to be timed. A chunk is then as many as would keep a worker busy for a moment, going by the
latest. More chunks are allowed each time that the others have had to be held back, so branches that take long, or that
no worker is there to time, are all out soon.
"""

_SECONDS = 0.05
_MOST = 500
_FIRST_CHUNKS = 16
_GROWTH = 8
"""A chunk has at most this many branches for each that has been timed."""
_CHUNKS_IN_A_WINDOW = 64
_MOST_WINDOWS = 16


class Sizes:
    _timed = 0

    def __init__(self, limit: int | None, out: int, first: int) -> None:
        """`limit` is the fork's, and `out` how many chunks are out already."""
        self._most = _MOST if limit is None else max(1, min(limit // 4, _MOST))
        self._fitting, self.size = _MOST, first
        self.allowed = out + _FIRST_CHUNKS

    def note(self, ended: int, seconds: float) -> None:
        self._timed += ended
        self.size = max(1, min(int(ended * _SECONDS / (seconds or 1e-9)), _GROWTH * self._timed, self._most))

    def note_fitting(self, count: int) -> None:
        """No more than this many items fitted in a chunk."""
        self._fitting = count

    def allow_more(self) -> None:
        self.allowed *= 4 if self.size == 1 else 2

    def windows(self, window: int) -> int:
        """How many of a fork's usual windows it takes to keep the workers in chunks."""
        return max(1, min(min(self.size, self._fitting) * _CHUNKS_IN_A_WINDOW // window, _MOST_WINDOWS))

"""The long stretches that two values have in common, in a few searches and comparisons that each run in C."""

from collections.abc import Callable, Iterator

NEEDLE = 256
"""The shortest stretch that is looked for."""
_MOST_MISSES = 24
"""Each is a pass over the earlier value."""


def overlaps(new: bytes, start: int, stop: int, old: bytes) -> Iterator[tuple[int, int, int]]:
    """Stretches of `new[start:stop]` that `old` has, in order: where in `new`, where in `old`, and how long."""
    at, stride, misses, expected = start, NEEDLE, 0, 0
    while at + NEEDLE <= stop and misses < _MOST_MISSES:
        needle = new[at : at + NEEDLE]
        found = old.find(needle, expected)
        if found < 0 and (found := old.find(needle, 0, expected + NEEDLE)) < 0:
            at, stride, misses = at + stride, stride * 3, misses + 1
            continue
        before, after = _alike_before(new, at, old, found, at - start), _alike_after(new, at, old, found, stop - at)
        yield at - before, found - before, before + after
        at = start = at + after
        stride, expected = NEEDLE, found + after
        misses += after < 4 * NEEDLE  # text that repeats itself is found everywhere, and leads nowhere


def _alike_after(new: bytes, at: int, old: bytes, found: int, most: int) -> int:
    view = memoryview(new)
    return _longest(lambda a, b: old.startswith(view[at + a : at + b], found + a), min(most, len(old) - found))


def _alike_before(new: bytes, at: int, old: bytes, found: int, most: int) -> int:
    return _longest(lambda a, b: old.startswith(memoryview(new)[at - b : at - a], found - b), min(most, found))


def _longest(alike: Callable[[int, int], bool], most: int) -> int:
    """How far two values are alike. Most often that is to the end, or to just before the brackets that close one."""
    known, trial = 0, most - 8 if most > 16 else most
    while known < most:
        if alike(known, trial):
            known = trial
        else:
            most = trial - 1
        trial = (known + most + 1) // 2
    return known

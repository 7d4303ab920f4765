"""The large values in encoded records, and the few of them that a run keeps in mind."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter

import msgspec

from asyncflow.core.excerpts import LEAST_BYTES, Excerpt

_SHELVED = 16
_FIELDS = 16
"""No record has more. A longer array is looked into only if its items are large on average."""
_HEADERS = {0xC5: 3, 0xC6: 5, 0xDA: 3, 0xDB: 5, 0xDC: 3, 0xDD: 5}
_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def large_values(array: bytes | memoryview, offset: int = 0) -> list[tuple[int, int]]:
    """Where each begins and ends in a MessagePack array, at any depth."""
    header = _HEADERS.get(array[0], 1)
    if header > 1 and (count := int.from_bytes(array[1:header])) > _FIELDS and len(array) < count * LEAST_BYTES // 4:
        return []
    found, at = [], offset + header
    for item in _items(array):
        if (size := len(item)) >= LEAST_BYTES:
            view = memoryview(item)
            if view[0] in _ARRAYS:
                found += large_values(view, at)
            else:
                found.append((at + _HEADERS.get(view[0], 0), at + size))
        at += size
    return found


class Places:
    """Where the bytes of something are stored."""

    def __init__(self, excerpts: list[Excerpt]) -> None:
        self._excerpts = excerpts
        self._ends = list(accumulate([length for _, _, length in excerpts]))

    def of(self, start: int, stop: int) -> Iterator[Excerpt]:
        index = bisect_right(self._ends, start)
        while start < stop:
            (source, offset, length), end = self._excerpts[index], self._ends[index]
            yield source, offset + length - (end - start), min(end, stop) - start
            start, index = end, index + 1


class Value(msgspec.Struct, eq=False, gc=False):
    seq: int
    """That of the last batch to hold it."""
    data: bytes
    excerpts: list[Excerpt]
    checksums: dict[int, bytes]
    """Those of the batches in which the excerpts are."""


class Shelf:
    """The latest values, oldest first. Apart from the two largest, they take at most `room` bytes."""

    def __init__(self, room: int) -> None:
        self.values: list[Value] = []
        self._room = room

    def add(self, value: Value) -> None:
        values = self.values
        insort(values, value, key=attrgetter("seq"))
        self._room -= len(value.data)
        if len(values) > _SHELVED:  # a fork's many results must not push out a long list
            self.remove(min(values[: _SHELVED // 2], key=_size))
        while self._room < 0 and self._room + sum(sorted(map(_size, values))[-2:]) < 0:
            self.remove(values[0])

    def remove(self, value: Value) -> None:
        self.values.remove(value)
        self._room += len(value.data)


def _size(value: Value) -> int:
    return len(value.data)

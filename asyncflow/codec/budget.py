"""What one encoding may spend, and how a large one keeps its memory down.

The data of a large value would take several times the memory of its text, and so many new lists and dicts make
the cyclic garbage collector walk the whole process again and again. So the items of its long collections are
sealed: each is written as JSON as soon as it is dumped. A collection keeps its type, length and keys, but a
shape that looks any deeper into data that it has dumped must pass it through `Budget.readable` first.
"""

from collections.abc import Callable, Container
from typing import Any

import msgspec

from asyncflow.codec.wire import dumps, parse
from asyncflow.errors import EncodingError

MAX_VALUE_BYTES = 32 * 1024 * 1024
# Well inside the interpreter's limit, so that what one stack could write another can read.
MAX_DEPTH = 200


class Budget:
    """What one encoding may still spend.

    Shapes charge a lower bound of their size before they do the work, so a huge value, or a small one
    that refers to the same parts over and over, is refused before it is built.
    """

    room = MAX_VALUE_BYTES
    rehearsing = False
    """True while a rebuilt object is dumped only to be compared with its original."""
    bare = False
    """True for data that is only compared or digested, which has no notes, such as a fold."""
    lacking: Container[tuple[type, str]] = ()
    """The fields that bare data leaves out."""
    seal_below = 0
    """Sealing starts once `room` is less than this."""

    def spend(self, size: int, depth: int = 0) -> None:
        self.room -= size
        if self.room < 0:
            raise too_large(f"at least {MAX_VALUE_BYTES - self.room:,}")
        if depth >= MAX_DEPTH:
            raise too_deep()

    def dump_all(self, shape: Any, values: list[Any], depth: int) -> list[Any] | None:
        """The data of many values, perhaps sealed, if it has a quicker way than to dump each."""
        return None

    def readable(self, data: Any) -> Any:
        """`data` with nothing sealed in it."""
        return parse(dumps(data)) if self.room < self.seal_below else data


class SealingBudget(Budget):
    """For data that goes straight to `dumps`. A small value would only lose time by sealing."""

    seal_below = MAX_VALUE_BYTES - 64 * 1024


class BareBudget(SealingBudget):
    bare = True


class Comparing(Budget):
    rehearsing = bare = True

    @classmethod
    def without(cls, lacking: Container[tuple[type, str]]) -> "Comparing":
        budget = cls()
        budget.lacking = lacking
        return budget


Dump = Callable[[Any, Budget, int], Any]


def sealing(dump: Dump) -> Dump:
    def seal(value: Any, budget: Budget, depth: int) -> Any:
        seal_below, budget.seal_below = budget.seal_below, 0  # or every level would copy the text again
        try:
            return msgspec.Raw(dumps(dump(value, budget, depth)))
        finally:
            budget.seal_below = seal_below

    return seal


def too_large(size: str) -> EncodingError:
    return EncodingError(
        f"the value is too large: {size} bytes, and the limit is 32 MiB; "
        "keep it in a file or an object store and pass a reference"
    )


def too_deep() -> EncodingError:
    return EncodingError(f"the value contains itself, or is nested more than {MAX_DEPTH} levels deep")

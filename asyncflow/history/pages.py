"""Pages of history, bounded in count and in bytes."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from asyncflow.checks import at_least_one
from asyncflow.codec import Codec
from asyncflow.history.events import BatchInfo, HistoryEvent
from asyncflow.history.reader import Reader
from asyncflow.stores.protocol import READ_BYTES

PAGE_BYTES = READ_BYTES
"""A page holds at least one event, and beyond that about this much."""


@attrs.frozen
class HistoryPage:
    events: Sequence[Any]
    next_token: str | None = None


class HistorySource(Protocol):
    """What a read strategy reads from."""

    @property
    def run_id(self) -> str: ...
    @property
    def task_list(self) -> str: ...
    @property
    def identity(self) -> str: ...

    async def page(self, size: int = 1000, token: str | None = None) -> HistoryPage:
        """The newest events, or those after the page that gave `token`. Newest first."""


def check_page_size(size: int) -> int:
    return at_least_one(size, "a page size")


async def read_events(reader: Reader, codec: Codec, seq: int, stop: int, size: int) -> list[HistoryEvent]:
    """One page's worth, from `seq` towards `stop`, which is left out and may lie on either side."""
    events: list[HistoryEvent] = []
    step, room = 1 if stop > seq else -1, PAGE_BYTES
    while seq != stop and len(events) < size:
        wanted = min(size - len(events), abs(stop - seq))
        span = await reader.span(seq, step < 0, max(wanted, 100))
        batch = BatchInfo(reader.run_id, span.time, span.size // len(span.records), codec, reader.mark)
        available = span.end - seq if step > 0 else seq - span.seq + 1
        count = min(wanted, available, max(room // batch.size_each, 0 if events else 1))
        if not count:
            break
        records, first = span.records, span.seq
        events += [HistoryEvent(n, records[n - first], batch) for n in range(seq, seq + count * step, step)]
        seq, room = seq + count * step, room - count * batch.size_each
    return events


@attrs.frozen
class Tokens:
    """The page tokens of one reading of one run.

    Their check sum catches mix-ups. It is no secret, as a token gives nothing that its holder lacks.
    """

    run_id: str
    incarnation: object

    def at(self, seq: int) -> str | None:
        """The token of the page that starts with `seq`. There is none before the first event."""
        digest = hashlib.blake2b(f"{self.incarnation}:{self.run_id}:{seq}".encode(), digest_size=8)
        return f"{seq}.{digest.hexdigest()}" if seq else None

    def place(self, token: str | None, head: int) -> int:
        if token is None:
            return head
        digits = token.partition(".")[0] if isinstance(token, str) else ""
        seq = int(digits) if digits.isdecimal() and len(digits) < 20 else 0
        if seq <= head and token == self.at(seq):
            return seq
        raise ValueError(f"{token!r:.80} is not a page token of run {self.run_id!r}")


@attrs.define
class StoredSource:
    """A run's history as it stood at `head`, however much is appended meanwhile."""

    reader: Reader
    codec: Codec
    head: int
    incarnation: object
    task_list: str
    identity: str

    @property
    def run_id(self) -> str:
        return self.reader.run_id

    async def page(self, size: int = 1000, token: str | None = None) -> HistoryPage:
        tokens = Tokens(self.run_id, self.incarnation)
        seq = tokens.place(token, self.head)
        events = await read_events(self.reader, self.codec, seq, 0, check_page_size(size))
        return HistoryPage(events, tokens.at(seq - len(events)))

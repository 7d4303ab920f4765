"""What a store does. Batches and mail are opaque bytes, and no scheduling rule lives here.

- A run has at most one owner. Every change of owner raises its epoch.
- An append lands only if the run's epoch and sequence number are as it expects. A refusal leaves
  the rest of the commit standing; an exception voids all of it, or leaves its fate unknown.
- A run's `due` is when it next needs attention: the earlier of what its last append said and its
  earliest unread mail. A run released with unread mail therefore stays claimable.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, Protocol

import msgspec

Status = Literal["running", "waiting", "completed", "failed", "cancelled", "blocked"]

FINAL: tuple[Status, ...] = ("completed", "cancelled")
ENDED: tuple[Status, ...] = (*FINAL, "failed")

READ_BYTES = 1 << 20
"""A read stops once it has this many bytes."""
MAIL_LIMIT = 2000
MAIL_BYTES = 8 * READ_BYTES
SHORT_HISTORY = 32
"""A claim brings a history of at most this many records with it."""
UNLISTED = "\x1f"
"""A run whose machine's name holds this is the runtime's own, and is listed only by that name."""


class Value(msgspec.Struct, gc=False):
    pass


class Row(Value):
    number: int
    """Rises with each new run."""
    id: str
    machine: str
    status: Status
    reason: str | None
    owner: str | None
    epoch: int
    seq: int
    checkpoint: int
    due: float | None
    created: float
    updated: float
    crashes: int = 0
    """How many owners in a row died while it was running. An append with batches, or `seize`, clears it."""


class Batch(Value):
    seq: int
    """That of its first record. A history starts at 1."""
    count: int
    time: float
    body: bytes


class Checkpoint(Value):
    seq: int
    pieces: list[bytes]


class Create(Value):
    """Refused if the id is taken. The watcher is registered either way, unless that run has yet to be committed."""

    id: str
    machine: str
    epoch: int
    batch: Batch
    status: Status
    owned: bool = False
    due: float | None = None
    watcher: str | None = None
    """A run that is sent mail, with no body and this run's id as its sender, whenever this one ends."""


class Append(Value):
    id: str
    epoch: int
    seq: int
    batches: list[Batch]
    status: Status
    reason: str | None = None
    release: bool = False
    due: float | None = None
    read: Sequence[int] = ()
    """The ids of the mail that these batches fold in."""
    checkpoint: Checkpoint | None = None
    local: bool = False
    """The run was started by this worker and has never left it, so its end is not worth a hint to the others."""

    @property
    def next_seq(self) -> int:
        seq = self.seq
        for batch in self.batches:
            seq += batch.count
        return seq


class Send(Value):
    """Accepted once for each key, unless the run is unknown or final."""

    id: str
    key: str
    body: bytes
    at: float
    delayed: bool = False
    """Otherwise it is due at once, whatever the reader's clock says."""
    unblock: bool = False


Operation = Create | Append | Send


class Mail(Value):
    id: int
    """Never reused."""
    run: str
    at: float
    body: bytes
    sender: str | None


class Poll(Value):
    machines: Mapping[str, int]
    """The most runs to claim of each, in this order, the longest due first. `room` is the most in all."""
    now: float
    room: int
    unblock: bool = False
    """First make these machines' blocked runs claimable."""
    holding: Collection[str] | None = None
    """If given, first release this worker's other runs: it has lost track of them."""


class Work(Value):
    claimed: list[tuple[Row, list[Batch]]]
    """Each with its whole history where that is short, to spare a read."""
    mail: list[Mail]
    """What is due for this worker's runs, in order for each."""
    more_mail: bool
    next_due: float | None
    """The earliest `due` among the runs that it holds or could claim."""


class Transaction(Protocol):
    """As `Store`, but nothing is committed or retried here. It takes creates and sends only."""

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]: ...
    async def get(self, ids: Collection[str]) -> list[Row]: ...
    async def read(self, id: str, seq: int, limit: int, reverse: bool) -> list[Batch]: ...


class Store(Protocol):
    """One connection. It raises `StoreError`, and waits out a busy database instead of reporting it."""

    overlaps: bool
    """Whether a commit goes on at full speed while the event loop is busy."""

    async def open(self, lease: float | None, hint: Callable[[], None]) -> None:
        """With a lease, join as a worker. The store may call `hint`, on the loop, when others have made work due."""

    def within(self, connection: object) -> "Transaction":
        """Act through the application's own database connection, inside whatever transaction it has open."""

    async def close(self) -> None:
        """Return promptly. Whatever this worker still owns becomes claimable."""

    def renew(self) -> None:
        """Keep the lease. Called from a thread, so that a blocked event loop does not lose it."""

    async def commit(self, operations: Sequence[Operation], now: float) -> list[bool]:
        """Apply all in one durable transaction, and say of each whether it was accepted."""

    async def poll(self, poll: Poll) -> Work:
        """Free the runs of dead workers, claim what is due, and fetch the mail."""

    async def seize(self, id: str, until: float) -> Row | None:
        """Take a run from its owner, if any, and keep it from being claimed before `until`."""

    async def get(self, ids: Collection[str]) -> list[Row]: ...

    async def watched_by(self, id: str) -> list[Row]:
        """The runs that `id` watches and that have not ended."""

    async def scan(self, machine: str | None, status: Status | None, before: int | None, limit: int) -> list[Row]:
        """Newest first, from the number below `before`."""

    async def read(self, id: str, seq: int, limit: int, reverse: bool) -> list[Batch]:
        """Batches from the one that holds `seq`, until they hold `limit` records or `READ_BYTES`."""

    async def inbox(self, id: str, limit: int) -> list[Mail]:
        """A look at one run's unread mail, due or not."""

    async def checkpoint(self, id: str) -> Checkpoint | None: ...

    async def purge(self, before: float, limit: int) -> bool:
        """Delete up to `limit` rows of final runs that no unfinished run watches. True if more may be left."""

    async def version(self) -> int:
        """A hint: it changes when another connection commits."""

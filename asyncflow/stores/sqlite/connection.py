"""Connections that stay safe when other code in the process opens and closes the store's files.

That drops SQLite's own locks at any moment (see `locks.py`), so `LockedConnection` holds each of them again, on the
bytes where SQLite looks for them (https://sqlite.org/walformat.html). They bind any program that uses SQLite.

| While it | It holds                                   | So that nobody                                           |
|----------|--------------------------------------------|----------------------------------------------------------|
| is open  | the database and the log's index, shared   | takes itself for the last user or the first, and deletes |
|          |                                            | the log or empties its index                             |
| reads    | the first two read marks, shared           | copies the log into the database, or starts it again     |
| writes   | the write lock, until the commit has ended | writes or starts the log again, even in the checkpoint   |
|          |                                            | with which a commit may end                              |

Opening and closing change the files before the first lock and after the last, so ours take turns at those.
All this relies on a job starting each write with `execute("begin immediate")`, and each read with `execute`.
"""

import collections
import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from asyncflow.errors import StoreError
from asyncflow.stores.sqlite import locks
from asyncflow.stores.sqlite.locks import EXCLUSIVE, FREE, SHARED, LockFile, request

# In the database. The turn is the first byte after those that SQLite locks.
_USE, _END_USE = (request(kind, 0x40000002, 510) for kind in (SHARED, FREE))
_TURN, _END_TURN = (request(kind, 0x40000200, 1) for kind in (EXCLUSIVE, FREE))
# In the log's index.
_WRITE, _END_WRITE = (request(kind, 120, 1) for kind in (EXCLUSIVE, FREE))
_READ, _END_READ = (request(kind, 123, 2) for kind in (SHARED, FREE))
_USE_INDEX = request(SHARED, 128, 1)

_FRESH_SECONDS = 0.002
"""For this long, the look at the log after one commit serves as the look before the next."""

T = TypeVar("T")
_execute = sqlite3.Connection.execute


class Connection(sqlite3.Connection):
    """It knows which file its log is."""

    __slots__ = ("_checked", "_find_log", "_log", "_path")

    def __init__(self, path: Path, *args: Any, **options: Any) -> None:
        super().__init__(path, *args, **options)
        self._path = Path(path).resolve()
        self._find_log = locks.inode_finder(f"{self._path}-wal")
        self._log: int | None = None
        """Its inode, once a job has opened it."""
        self._checked = 0.0

    def perform(self, job: Callable[..., T], args: tuple[Any, ...]) -> T:
        """Run a job and leave nothing open. What it wrote counts only if the log was in place before and after."""
        if time.monotonic() - self._checked > _FRESH_SECONDS:
            self._check_log()
        changes = self.total_changes
        try:
            result = job(self, *args)
        finally:
            self._end_job()
        if self._log is None:
            self._log = self._find_log()
        elif self.total_changes != changes:
            self._check_log()
        return result

    def _end_job(self) -> None:
        if self.in_transaction:
            self.rollback()

    def _has_lost_log(self) -> bool:
        return self._log is not None and self._find_log() != self._log

    def _check_log(self) -> None:
        """What is written to a deleted log is seen by no newcomer, and is gone when the process ends.

        Opening again is not safe, as the connections of a process share the old log's index until all have closed.
        """
        if not self._has_lost_log():
            self._checked = time.monotonic()
            return
        self._checked = 0.0
        if self._find_log() is None:  # nobody has begun another, so what it holds can be saved
            with contextlib.suppress(sqlite3.Error):
                _execute(self, "pragma wal_checkpoint(truncate)").fetchall()
        raise StoreError(
            f"{self._path}-wal was deleted while the store was open, so nothing more can be recorded; "
            "stop every process that uses the store, then start them again"
        )


class LockedConnection(Connection):
    __slots__ = ("_bounds", "_database", "_index", "_reading", "_writing")

    def __init__(self, path: Path, *args: Any, **options: Any) -> None:
        super().__init__(path, *args, **options)
        self._database = _borrow(self._path)
        self._index: LockFile | None = None
        """None until the database has a log."""
        self._reading = self._writing = False
        self._bounds = self.cursor()
        """For beginning and committing. Making no cursors for those pays for some of the locks."""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        index = self._index or self._attach()
        if index is None:
            return _execute(self, sql, parameters)
        if self._writing:
            cursor = self._bounds.execute(sql) if sql == "commit" else _execute(self, sql, parameters)
            if not self.in_transaction:
                self._let_go(index)
            return cursor
        if sql == "begin immediate":
            return self._begin(index)
        if not self._reading:
            _wait_for(index, _READ)
            self._reading = True
        return _execute(self, sql, parameters)

    def _attach(self) -> LockFile | None:
        try:
            if not (self._database.lock(_TURN) and self._database.lock(_USE)):
                busy = sqlite3.OperationalError("database is locked")
                busy.sqlite_errorcode = sqlite3.SQLITE_BUSY
                raise busy
            # SQLite comes first: it rebuilds an index that it finds unlocked, which a power cut may have left stale.
            _execute(self, "pragma schema_version").fetchall()
            if _execute(self, "pragma journal_mode").fetchall() == [("wal",)]:
                self._index = _borrow(Path(f"{self._path}-shm"))
                _wait_for(self._index, _USE_INDEX)
        finally:
            if self._index is None:
                self._database.lock(_END_USE)  # which would keep the database from getting a log
            self._database.lock(_END_TURN)
        return self._index

    def _begin(self, index: LockFile) -> sqlite3.Cursor:
        """Let SQLite take the write lock, then take it over. Every commit changes the head of the index."""
        if self._reading:
            self._let_go(index)
        while True:
            head = index.head()
            cursor = self._bounds.execute("begin immediate")
            index.lock_as_process(_END_WRITE)
            self._writing = index.lock(_WRITE)
            if self._writing and index.head() == head:
                return cursor
            # Another writer came between. A rollback would tidy the index under it; an empty commit touches nothing.
            _execute(self, "commit")
            self._let_go(index)

    def _let_go(self, index: LockFile) -> None:
        index.lock(_END_WRITE if self._writing else _END_READ)
        self._reading = self._writing = False

    def _end_job(self) -> None:
        try:
            if self.in_transaction:
                self.rollback()
        finally:
            if self._index is not None and (self._reading or self._writing):
                self._let_go(self._index)

    def close(self) -> None:
        files = [self._database] if self._index is None else [self._index, self._database]
        try:
            _wait_for(self._database, _TURN)
            # The last to close folds the log into the database, and deletes whatever has the log's name.
            if not self._has_lost_log():
                self._database.lock(_END_USE)
                if self._index is not None:
                    self._index.lock(request(FREE))
            super().close()
        finally:
            _give_back(files)


def check_library() -> None:
    """The store's SQL has `returning`, from 3.35, and `json_each`, which was optional before 3.38."""
    needs = (
        f"asyncflow needs SQLite 3.35 or later with its JSON functions, and this Python has {sqlite3.sqlite_version}"
    )
    cure = "use a Python with a newer SQLite, or a PostgreSQL store"
    if sqlite3.sqlite_version_info < (3, 35):
        raise StoreError(f"{needs}; {cure}")
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        try:
            db.execute("select * from json_each('[]')")
        except sqlite3.OperationalError:
            raise StoreError(f"{needs} without them; {cure}") from None


def connection_class(path: Path) -> type[Connection]:
    may_write = os.access(path, os.W_OK) or not path.exists()  # a lock to write needs the right to
    return LockedConnection if locks.available() and may_write else Connection


def _wait_for(file: LockFile, lock: bytes) -> None:
    while not file.lock(lock):
        time.sleep(0.0005)


_spare: collections.deque[LockFile] = collections.deque()
"""Descriptors of stores that are still in use. Closing one would drop the locks of the application's own connection."""


def _take_spares() -> list[LockFile]:
    files = []
    with contextlib.suppress(IndexError):
        while True:
            files.append(_spare.pop())
    return files


def _borrow(path: Path) -> LockFile:
    files = _take_spares()
    found = next((file for file in files if file.path == path and file.is_in_place()), None)
    _spare.extend(file for file in files if file is not found)
    return found or LockFile(path)


def _give_back(files: list[LockFile]) -> None:
    for file in files:
        file.lock(request(FREE))
    for file in files + _take_spares():
        if file.is_in_place() and os.path.exists(f"{file.path}".removesuffix("-shm") + "-shm"):
            _spare.append(file)
        else:
            file.close()

"""Locks on a file that closing another descriptor of it cannot drop.

SQLite takes POSIX locks, and a process loses all of those on a file when it closes any descriptor of that file, as
a task does that merely reads it. Linux also has locks that belong to one open file. They conflict with POSIX locks,
even those of the same process, so every other user of SQLite respects them.

A forked child would share them and keep them after its parent had died, so it closes its copies at once.
"""

import errno
import functools
import mmap
import os
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

SHARED, EXCLUSIVE, FREE = 0, 1, 2
_F_SETLK, _F_OFD_GETLK, _F_OFD_SETLK = 6, 36, 37
_AT_FDCWD, _STATX_INO = -100, 0x100


def request(kind: int, start: int = 0, length: int = 0) -> bytes:
    """A `struct flock`. With no length it covers the whole file."""
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)


@functools.cache
def available() -> bool:
    if sys.platform != "linux" or sys.maxsize < 1 << 32:
        return False
    try:
        import ctypes

        with open(os.devnull, "rb") as file:  # some sandboxes only imitate Linux
            return bool(_libc().fcntl(file.fileno(), _F_OFD_GETLK, ctypes.c_buffer(request(SHARED))) == 0)
    except (ImportError, OSError):
        return False


@functools.cache
def _libc() -> Any:
    """Unlike the module `fcntl`, this keeps the interpreter lock, which is slow to get back from a busy event loop."""
    import ctypes

    return ctypes.PyDLL(None, use_errno=True)


def inode_finder(path: str) -> Callable[[], int | None]:
    """Gives a function that says which file has this name now, if any."""

    def by_stat() -> int | None:
        try:
            return os.stat(path).st_ino
        except FileNotFoundError:
            return None

    if not (available() and hasattr(_libc(), "statx")):
        return by_stat
    import ctypes

    statx, name, answer = _libc().statx, os.fsencode(path), (ctypes.c_uint64 * 32)()
    # Once asked for a file's times, Linux keeps finer ones, which makes the next commit to it a quarter slower.
    return lambda: by_stat() if statx(_AT_FDCWD, name, 0, _STATX_INO, answer) else answer[4]


class LockFile:
    """One descriptor, and the locks that it holds. No call waits."""

    def __init__(self, path: Path, create: bool = False) -> None:
        import ctypes

        self.path = path
        self._fcntl, self._errno = _libc().fcntl, ctypes.get_errno
        self._head: mmap.mmap | None = None
        with _forking:
            self._descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o644)
            _open.add(self)

    def lock(self, request: bytes, command: int = _F_OFD_SETLK) -> bool:
        """False if another holds a lock that is in the way."""
        if self._fcntl(self._descriptor, command, request) == 0:
            return True
        if (code := self._errno()) in (errno.EAGAIN, errno.EACCES):
            return False
        raise OSError(code, os.strerror(code), str(self.path))

    def lock_as_process(self, request: bytes) -> bool:
        """Change the POSIX locks of this process, which are SQLite's."""
        return self.lock(request, _F_SETLK)

    def head(self) -> bytes:
        """The first 96 bytes, which in a log's index are the two copies of its header."""
        if self._head is None:
            with _forking:
                self._head = mmap.mmap(self._descriptor, 96, access=mmap.ACCESS_READ)
        return self._head[:]

    def is_in_place(self) -> bool:
        """Whether its path still leads to it."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except OSError:
            return False

    def close(self) -> None:
        with _forking:
            if self in _open:
                self.lock(request(FREE))  # a child that is starting up may have a copy still
                self._forget()

    def _forget(self) -> None:
        _open.remove(self)
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)
        if self._head is not None:
            self._head.close()  # it holds the file open too


_open: set[LockFile] = set()
_forking = threading.RLock()


def _disown() -> None:
    _forking.release()
    for file in list(_open):
        file._forget()


if sys.platform == "linux":
    os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_disown)

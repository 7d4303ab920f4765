"""Where histories are kept."""

import contextlib
import re
from importlib.util import find_spec
from pathlib import Path

from asyncflow.errors import StoreError
from asyncflow.stores.memory import MemoryStore
from asyncflow.stores.protocol import Store
from asyncflow.stores.sqlite import SqliteStore

_FORMS = "use 'memory://', 'sqlite:///relative/path', 'sqlite:////absolute/path' or 'postgresql://user@host/database'"
# As SQLAlchemy writes it too, with the drivers and options that make no difference to the file.
_SQLITE = re.compile(
    r"sqlite(\+aiosqlite|\+pysqlite)?:///(?P<path>.*?)(\?((check_same_thread|timeout)=[\w.]+&?)+)?", re.DOTALL
)


def _postgres(url: str, create: bool) -> Store:
    if find_spec("asyncpg") is None:
        raise StoreError(
            'a PostgreSQL store needs the driver asyncpg: run `pip install ".[postgres]"` in a checkout of asyncflow, '
            "or `pip install asyncpg`"
        )
    from asyncflow.stores.postgres import PostgresStore

    return PostgresStore(url, create)


def from_url(url: str, create: bool = True) -> Store:
    """Nothing is opened yet. Without `create`, opening will refuse a database that does not exist."""
    if url == "memory://":
        return MemoryStore()
    if re.match(r"postgres(ql)?(\+\w+)?://", url):
        return _postgres(url, create)
    path = match["path"] if (match := _SQLITE.fullmatch(url)) else ""
    if path not in ("", ":memory:") and not re.search(r"[\x00]|\?\w+=", path):
        with contextlib.suppress(RuntimeError):  # "~" names an unknown user
            return SqliteStore(Path(path).expanduser().resolve(), create)
    raise StoreError(f"{_shown(url)!r} is not a store URL that asyncflow knows; {_FORMS}")


def _shown(url: str) -> str:
    """Only the scheme of what may hold a password."""
    scheme = match[0] if (match := re.match(r"[\w+.-]+://", url)) else ""
    harmless = "@" not in url and (scheme == "sqlite://" or not (scheme or "=" in url))
    return url if harmless else f"{scheme}..."

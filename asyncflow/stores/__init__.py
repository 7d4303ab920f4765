"""Where histories are kept."""

import re
from importlib.util import find_spec
from pathlib import Path

from asyncflow.errors import StoreError
from asyncflow.stores.memory import MemoryStore
from asyncflow.stores.protocol import Store
from asyncflow.stores.sqlite import SqliteStore

_FORMS = "use 'memory://', 'sqlite:///relative/path', 'sqlite:////absolute/path' or 'postgresql://user@host/database'"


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
    if url.startswith(("postgresql://", "postgres://")):
        return _postgres(url, create)
    path = url.removeprefix("sqlite:///")
    if path != url and path not in ("", ":memory:") and not re.search(r"[\x00]|\?\w+=", path):
        return SqliteStore(Path(path).expanduser().resolve(), create)
    # Only the scheme of a foreign URL is repeated, as the rest may hold a password.
    scheme, marker, _ = url.partition("://")
    shown = url if scheme == "sqlite" or not (marker or "=" in url or "@" in url) else f"{marker and scheme}://..."
    raise StoreError(f"{shown!r} is not a store URL that asyncflow knows; {_FORMS}")

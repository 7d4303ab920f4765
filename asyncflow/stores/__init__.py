"""Where histories are kept."""

import re
from pathlib import Path

from asyncflow.errors import StoreError
from asyncflow.stores.memory import MemoryStore
from asyncflow.stores.protocol import Store
from asyncflow.stores.sqlite import SqliteStore

_FORMS = "use 'memory://', 'sqlite:///relative/path' or 'sqlite:////absolute/path'"


def from_url(url: str, create: bool = True) -> Store:
    """Nothing is opened yet. Without `create`, opening will refuse a database that does not exist."""
    if url == "memory://":
        return MemoryStore()
    path = url.removeprefix("sqlite:///")
    if path != url and path not in ("", ":memory:") and not re.search(r"[\x00]|\?\w+=", path):
        return SqliteStore(Path(path).expanduser().resolve(), create)
    # Only the scheme of a foreign URL is repeated, as the rest may hold a password.
    scheme, marker, _ = url.partition("://")
    shown = url if scheme == "sqlite" or not (marker or "=" in url or "@" in url) else f"{marker and scheme}://..."
    raise StoreError(f"{shown!r} is not a store URL that asyncflow knows; {_FORMS}")

"""The SQLite store."""

from asyncflow.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]

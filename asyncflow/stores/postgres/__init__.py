"""The PostgreSQL store. Importing it needs the driver."""

from asyncflow.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]

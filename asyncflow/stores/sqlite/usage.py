"""Looks at the tables of `tickets.py`, for the memory store too."""

from sqlite3 import Connection

from asyncflow.stores.oversight import Usage
from asyncflow.stores.turns import IN_LINE


def of_limits(db: Connection) -> list[Usage]:
    halves = db.execute(
        """select name, paces, max(size), max(rate), sum(held), sum(users - held) from (
            select name, paces, size, rate, held, users from gates
            union all select name, paces, size, rate, 0, 0 from bounds
        ) group by name, paces"""
    )
    return [Usage(name, bool(paces), *rest) for name, paces, *rest in halves]


def waiting_runs(db: Connection) -> set[object]:
    return {run for (run,) in db.execute(f"select run from tickets where id <> {IN_LINE} and granted is null")}

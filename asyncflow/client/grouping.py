"""Failed runs, grouped by their error."""

import os
import re
from collections import defaultdict
from datetime import datetime
from typing import Any, Unpack

import attrs

from asyncflow.client.client import Client
from asyncflow.client.search import Filters, filter_of, pages
from asyncflow.client.successors import listed_as
from asyncflow.clock import to_datetime
from asyncflow.machine.machine import Machine
from asyncflow.stores.protocol import Row, Status

MOST_RUNS = 20_000

_WHERE = re.compile(r"""\Astate (['"]).*?\1 failed with """, re.DOTALL)
_PARTICULAR = re.compile(
    r"\b(?i:HTTP|status|code|errno)\W{0,3}\d{1,3}\b|(\b[a-fA-F][a-fA-F-]*\d[\da-fA-F-]*|\d[\da-fA-F-]*\b|\d+)"
)
"""Its group is a number or an id. The number of a status tells errors apart, so it is not one."""
_COMPARED = 300


@attrs.frozen
class ErrorGroup:
    """Runs whose errors differ at most in their states, numbers and ids."""

    summary: str
    """The error, with an ellipsis for each part that differs."""
    error: str
    """What all of them begin with. As the filter `error`, it finds these runs, and any others that contain it."""
    count: int
    example: str
    """The id of the newest."""
    latest: datetime


@attrs.frozen
class ErrorGroups:
    groups: list[ErrorGroup]
    """The largest first."""
    grouped: int
    total: int
    """How many runs match. Only the newest `MOST_RUNS` or so are `grouped`."""


async def by_error(
    client: Client,
    machine: Machine[Any, Any] | str | None = None,
    status: Status = "failed",
    **filters: Unpack[Filters],
) -> ErrorGroups:
    connection = await client.connection()
    filter, grouped = await filter_of(connection, machine, status, **filters), 0
    alike: dict[str, list[tuple[str, Row]]] = defaultdict(list)
    total = None
    async for rows in pages(connection, filter):
        for row in rows:
            error = _WHERE.sub("", row.reason or "")[:_COMPARED]
            alike[_PARTICULAR.sub(lambda found: "…" if found[1] else found[0], error)].append((error, row))
        if (grouped := grouped + len(rows)) >= MOST_RUNS:
            total = await connection.store.oversight().count(filter)
            break
    groups = sorted((_group(*each) for each in alike.items()), key=lambda group: -group.count)
    return ErrorGroups(groups, grouped, total or grouped)


def _group(pattern: str, runs: list[tuple[str, Row]]) -> ErrorGroup:
    errors = list({error for error, _ in runs})
    latest = to_datetime(max(row.updated for _, row in runs))
    summary = errors[0] if len(errors) == 1 else pattern
    beginning = os.path.commonprefix(errors)  # noqa: RUF071  (these are not paths)
    return ErrorGroup(summary, beginning, len(runs), listed_as(runs[0][1]), latest)

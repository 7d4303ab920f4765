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
_MOST_RIVALS = 100
"""A group's filter is chosen to keep out this many of the largest other groups."""


@attrs.frozen
class ErrorGroup:
    """Runs whose errors differ at most in their states, numbers and ids."""

    summary: str
    """The error, with an ellipsis for each part that differs."""
    error: str
    """Text that all of them have. As the filter `error`, it finds these runs, and as few others as it can."""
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
    ranked = sorted(alike.items(), key=lambda each: -len(each[1]))
    rivals = {pattern: (runs[0][0], len(runs)) for pattern, runs in ranked[:_MOST_RIVALS]}
    return ErrorGroups([_group(pattern, runs, rivals) for pattern, runs in ranked], grouped, total or grouped)


def _group(pattern: str, runs: list[tuple[str, Row]], rivals: dict[str, tuple[str, int]]) -> ErrorGroup:
    """`rivals` has, by its pattern, an error of each large group and how many runs that group has."""

    def strays(text: str) -> int:
        return sum(count for other, (error, count) in rivals.items() if other != pattern and text in error)

    errors = list({error for error, _ in runs})
    summary = shared = errors[0]
    if len(errors) > 1:
        # "order 1 is late" and "order 2 is lost" begin alike, so only a later part tells their groups apart.
        beginning = os.path.commonprefix(errors)  # noqa: RUF071  (these are not paths)
        summary = _summary(errors)
        parts = sorted(summary.split("…"), key=len, reverse=True)
        shared = min(filter(None, [beginning, *parts]), key=strays, default="")
    latest = to_datetime(max(row.updated for _, row in runs))
    return ErrorGroup(summary, shared, len(runs), listed_as(runs[0][1]), latest)


def _summary(errors: list[str]) -> str:
    """A number that all of them have in one place, such as a port, stays."""
    places = zip(*map(_PARTICULAR.findall, errors), strict=False)
    differs = (len(set(place)) > 1 for place in places)
    return _PARTICULAR.sub(lambda found: "…" if next(differs, True) else found[0], errors[0])

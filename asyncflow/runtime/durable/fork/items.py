"""A rerun's items for a fork, beside those that the fork recorded."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from asyncflow.codec import Form
from asyncflow.core import records as r
from asyncflow.core.barrier import Barrier, count, noted
from asyncflow.errors import EncodingError
from asyncflow.runtime.run.run import OwnedRun

END: Any = object()


async def recorded(run: OwnedRun, barrier: Barrier) -> AsyncIterator[list[bytes]]:
    """The items that were taken from the source, a batch at a time."""
    since_turn = 0
    for index in range(count(barrier.pulls)):
        items = (await run.recall(noted(barrier.pulls, index), r.Pulled)).items
        yield items
        if (since_turn := since_turn + len(items)) > 1000:
            since_turn = 0
            await asyncio.sleep(0)


async def read_again(run: OwnedRun, barrier: Barrier, form: Form, items: Iterable[Any]) -> str | None:
    """Read as far as the first time, so that a shared iterator advances. Stops at a difference, and describes it."""
    number, source = 0, None
    async for batch in recorded(run, barrier):
        try:
            source = iter(items) if source is None else source
            for stored in batch:
                if (item := next(source, END)) is END:
                    return f"its source now ends after {number} items"
                if (data := form.encode(item)) != stored and not form.same(stored, data):
                    return f"item {number} is not the one that was recorded"
                number += 1
        except Exception as error:
            return f"reading item {number} raised {type(error).__name__}: {error}"
    try:
        if barrier.exhausted and next(iter(items) if source is None else source, END) is not END:
            return f"its source now has more than {number} items"
    except Exception as error:
        return f"reading past item {number} raised {type(error).__name__}: {error}"
    return None


async def line_up(run: OwnedRun, barrier: Barrier, form: Form, items: Sequence[Any]) -> list[int | None]:
    """For each recorded item, its place in today's list, or None if it has none."""
    places: dict[bytes, list[int]] = {}
    order: list[int | None] = []
    try:
        for place in reversed(range(len(items))):
            places.setdefault(form.encode(items[place]), []).append(place)
            if place % 1000 == 999:
                await asyncio.sleep(0)
        async for batch in recorded(run, barrier):
            for stored in batch:
                # An item that was stored under an earlier type is written differently today.
                free = places.get(stored) or places.get(form.encode(form.decode(stored)))
                order.append(free.pop() if free else None)
    except EncodingError:
        return [None] * barrier.pulled
    return order


def is_whole(order: list[int | None], items: Sequence[Any]) -> bool:
    return len(order) == len(items) and None not in order

"""Acting on all the runs that match: first a count to agree to, and then a stream of progress.

The server keeps nothing between the two, so any process of an application may answer either.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
import anyio.lowlevel
import attrs
import msgspec
from starlette.responses import Response, StreamingResponse

from asyncflow.client.bulk import Action, Progress, Selection, act, select
from asyncflow.client.client import Client
from asyncflow.dashboard.listing import Wanted
from asyncflow.dashboard.wire import complaint, dumped
from asyncflow.errors import AsyncflowError
from asyncflow.stores.protocol import ENDED


class Counted(msgspec.Struct):
    """What holds an action to the runs that were counted, however long the question stays open."""

    count: int
    before: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    until: float | None


class Order(msgspec.Struct, forbid_unknown_fields=True):
    action: Action
    filters: Wanted
    counted: Counted
    force: bool = False
    rematch: bool = False


async def count(client: Client, wanted: Wanted) -> Counted:
    selection = await select(client, **wanted.filters())
    # A run that ends while someone reads the count was not in it.
    until = (await client.connection()).clock.time() if wanted.status in ENDED else None
    return Counted(selection.count, selection.filter.before or 0, until)


async def carry_out(client: Client, order: Order) -> Response:
    """A line of JSON for each progress, and then one that says it has finished or why it has not."""
    filter, counted = (await select(client, **order.filters.filters())).filter, order.counted
    until = min((each for each in (filter.until, counted.until) if each is not None), default=None)
    selection = Selection(msgspec.structs.replace(filter, before=counted.before, until=until), counted.count)
    steps = act(client, order.action, selection, force=order.force, rematch=order.rematch)
    lines = (dumped(each) + "\n" async for each in _reports(steps))
    # The header keeps nginx from holding the progress back.
    return StreamingResponse(lines, media_type="application/x-ndjson", headers={"x-accel-buffering": "no"})


async def _reports(steps: AsyncIterator[Progress]) -> AsyncIterator[dict[str, Any]]:
    try:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                # A reader who leaves stops the work between two steps, and never halfway through a run's retry.
                await anyio.lowlevel.checkpoint()
                with anyio.CancelScope(shield=True):
                    progress = await anext(steps)
                yield attrs.asdict(progress)
        yield {"finished": True}
    except AsyncflowError as error:
        yield complaint(error)

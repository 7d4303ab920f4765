"""Looking through a history for the events of one state or kind."""

from typing import Any, get_args

import attrs

from asyncflow.client.run import Run
from asyncflow.core.records import Record
from asyncflow.history.events import HistoryEvent

KINDS: list[str] = sorted(record.__struct_config__.tag for record in get_args(Record))

_MOST_SEARCHED = 50_000
"""A search stops here, and says how far it came, so that no one request reads all of a long history."""
_SEARCH_PAGE = 1000


@attrs.frozen
class Found:
    events: list[HistoryEvent]
    """Newest first."""
    oldest: int
    newest: int
    """The stretch of the history that was searched."""


def _fits(event: HistoryEvent, state: str | None, kind: str | None) -> bool:
    return kind in (None, event.kind) and (state is None or f"{event.state}/".startswith(f"{state}/"))


async def search(
    run: Run[Any], beyond: int | None, backwards: bool, count: int, state: str | None = None, kind: str | None = None
) -> Found:
    """The next events past the one numbered `beyond`. A state's include those of all that is beneath it."""
    if kind is not None and kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    found: list[HistoryEvent] = []
    first = last = 0
    async for event in run.history(_SEARCH_PAGE if state or kind else count, backwards, beyond):
        first, last = first or event.seq, event.seq
        if _fits(event, state, kind):
            found.append(event)
        if len(found) == count or abs(last - first) + 1 == _MOST_SEARCHED:
            break
    return Found(found, last, first) if backwards else Found(found[::-1], first, last)

"""What becomes of the messages that a run has not consumed when it completes."""

from asyncflow.client.connection import Connection, fresh_id
from asyncflow.client.successors import creation, message, next_id
from asyncflow.core import records as r
from asyncflow.core.events import unconsumed_signals
from asyncflow.core.names import INPUT
from asyncflow.core.state import RunState
from asyncflow.stores.protocol import Create

_UNWANTED = "it was there when the run began, and the run completed without consuming any message"


def _left(state: RunState) -> list[tuple[str, r.Occurrence]]:
    return sorted([each for each in unconsumed_signals(state) if each[1].message_key], key=lambda each: each[1].seq)


def unwanted(state: RunState) -> list[r.Rejected]:
    """A successor would leave these too, and so would the next, for ever."""
    left = _left(state)
    if len(left) < state.messages:
        return []
    return [r.Rejected(name, _UNWANTED, seq=occurrence.seq) for name, occurrence in left if occurrence.early]


def successor(id: str, state: RunState, now: float) -> Create:
    """The store makes it only if there are messages for it, be they these or ones that this worker has yet to see."""
    input = state.first[INPUT]
    started = r.Started(
        state.machine, input.value or b"", input.checked, fresh_id(), priority=state.priority, labels=state.labels
    )
    create = creation(next_id(id), [started], now)
    create.messages = [
        message(
            create.id,
            Connection.mail_key(each.message_key),
            r.Signalled(name, each.value or b"", each.typed, each.message_key, is_message=True),
            each.sent_at,
        )
        for name, each in _left(state)
    ]
    return create

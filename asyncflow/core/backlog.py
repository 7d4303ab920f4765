"""The messages that a mailbox's run has inherited and not yet folded.

They count as having come before all else in the run, and are *drawn* into it only as it comes to need them. Each event
has a queue of its own, so a wait never has to go through the messages of other events.
"""

from asyncflow.core.state import RunState


def lacking(state: RunState) -> list[str]:
    """The events of which more must be drawn before any wait can end, or any state fire."""
    if state.backlog is None or state.forced:
        return []
    return [
        name
        for name in state.backlog.queues
        if (name in state.waiters or name not in state.first)
        and not (name in state.unconsumed and state.unconsumed[name][0].place)
    ]


def note_drawn(state: RunState, name: str) -> None:
    assert state.backlog is not None
    queues = state.backlog.queues
    head, end = queues[name]
    queues[name] = head + 1, end
    if head + 1 == end:
        del queues[name]
    if not queues:
        state.backlog = None

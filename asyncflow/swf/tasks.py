"""What a decider is given, and what it gives back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs

from asyncflow.swf.events import lower_first
from asyncflow.swf.queries import SwfHistory


@attrs.frozen
class DecisionTask:
    workflow_id: str
    run_id: str
    workflow_name: str
    workflow_version: str
    history: SwfHistory = attrs.field(repr=False)


Decision = Mapping[str, Any]
"""One of the `decisions` of SWF's `RespondDecisionTaskCompleted`."""

Decider = Callable[[DecisionTask], Awaitable[Sequence[Decision]]]


def decision(kind: str, /, **attributes: Any) -> Decision:
    """A decision by SWF's own names, such as `decision("StartTimer", timerId="t", startToFireTimeout="60")`."""
    return {"decisionType": kind, f"{lower_first(kind)}DecisionAttributes": attributes}

"""SWF's history events, in the shape that strategies and queries know."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

_IDS = ("activityId", "timerId", "markerName", "workflowId", "signalName", "id")
_REFERENCES = ("scheduledEventId", "initiatedEventId")

OPENINGS = frozenset(
    {"ActivityTaskScheduled", "LambdaFunctionScheduled", "StartChildWorkflowExecutionInitiated", "TimerStarted"}
)
_ENDINGS = ("Completed", "Failed", "TimedOut", "Canceled", "Terminated", "Fired")


def lower_first(name: str) -> str:
    return name[:1].lower() + name[1:]


@attrs.frozen
class SwfEvent:
    seq: int
    """SWF's `eventId`."""
    kind: str
    """SWF's `eventType`, such as `ActivityTaskCompleted`."""
    time: datetime = attrs.field(repr=False)
    value: Mapping[str, Any] = attrs.field(repr=False)
    """The event's attributes, as botocore gives them."""
    state: str | None = None
    """The id of its activity, timer, child workflow or Lambda function, or the name of its marker or signal.

    An outcome does not carry this. Queries fill it in from the event that began the work.
    """
    type_name: str | None = attrs.field(default=None, repr=False)
    """The name of the activity type, the child's workflow type or the Lambda function."""


def parse(raw: Mapping[str, Any]) -> SwfEvent:
    kind = raw["eventType"]
    value = raw.get(f"{lower_first(kind)}EventAttributes", {})
    state = next((value[key] for key in _IDS if key in value), None)
    typed = value.get("activityType") or value.get("workflowType") or value
    return SwfEvent(raw["eventId"], kind, raw["eventTimestamp"], value, state, typed.get("name") if state else None)


def opening_of(event: SwfEvent) -> int | None:
    """The `seq` of the event that began the work which this one reports on."""
    if event.kind.startswith("DecisionTask"):
        return None
    keys = ("startedEventId",) if event.kind.startswith("Timer") else _REFERENCES
    return next((event.value[key] for key in keys if key in event.value), None)


def ends_work(event: SwfEvent) -> bool:
    return event.kind.endswith(_ENDINGS)

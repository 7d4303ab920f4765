"""When a run is over, and with what result."""

from asyncflow.core.records import Closed, Failure
from asyncflow.core.repair import is_undone
from asyncflow.core.state import RunState


def verdict(state: RunState) -> Closed | None:
    """The record that ends the run, or None while a state is left to run or wait."""
    if state.active:
        return None
    if state.cancelled:
        return Closed("cancelled", by=state.cancelled_by, undone=is_undone(state))
    if state.failed:
        return Closed("failed", failure=state.nodes[state.failed[0]].failure, repairs=state.repairs)
    if state.pending or not state.declared:
        return None
    outputs = {name: state.first[name] for name in state.result if name in state.first}
    if state.result_named and all(output.value is None for output in outputs.values()):
        name = state.result[0]
        failure = Failure("NoResult", f"every state has ended, but the result event {name!r} never fired", "", name)
        return Closed("failed", failure=failure, repairs=state.repairs)
    return Closed("completed", outputs, len(state.result) == 1, growth=state.exported)

"""The checks that refuse a machine which cannot work, before any run of it starts."""

import graphlib
import inspect
from collections.abc import Mapping
from typing import Any

from asyncflow.codec import Codec
from asyncflow.core.names import INPUT
from asyncflow.errors import DefinitionError
from asyncflow.machine.callables import signature_of
from asyncflow.machine.machine import Declaration, Machine
from asyncflow.machine.signature import Signature
from asyncflow.machine.task import Task, as_event

Graph = Mapping[str, tuple[str, ...]]


def spelled(annotation: Any) -> str:
    return inspect.formatannotation(annotation)


def needs_of(state: Declaration, signature: Signature) -> tuple[str, ...]:
    machine = state.task.machine
    if callable(decorated := state.task.site.decorated()) and not isinstance(decorated, Task):
        raise DefinitionError(
            f"{state.task.describe()} has a decorator above the machine's, which would never run; put it beneath"
        )
    for need in state.needs:
        if isinstance(need, Task) and (need.machine is not machine or need.name not in machine.states):
            raise DefinitionError(
                f"{state.task.describe()} needs {need.describe()}, which is not one of its machine's states"
            )
    needs = tuple(as_event(need).name for need in state.needs)
    if not needs and (signature.positional or signature.accepts(1)):
        needs = (INPUT,)
    if not signature.accepts(len(needs)):
        raise DefinitionError(
            f"{state.task.describe()} takes {state.task.parameters.signature}, "
            f"which does not fit the {len(needs)} value(s) that it is given: {list(needs)}{signature.doubt}"
        )
    if state.when is not None:
        try:
            signature_of(state.when).bind(*needs)
        except TypeError as error:
            raise DefinitionError(f"the `when` of {state.task.describe()} must take its arguments: {error}") from None
        except ValueError:
            pass  # a built-in with no signature to check
    return needs


def in_order(machine: Machine[Any, Any], graph: Graph) -> list[str]:
    try:
        return [name for name in graphlib.TopologicalSorter(graph).static_order() if name in graph]
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise DefinitionError(f"the states of machine {machine.name!r} form a cycle: {cycle}") from None


def check_types(graph: Graph, signatures: Mapping[str, Signature], types: Mapping[str, Any], codec: Codec) -> None:
    for name, needs in graph.items():
        signature = signatures[name]
        for slot, need in enumerate(needs):
            wanted = signature.form(slot).annotation
            if not codec.fits(types.get(need, Any), wanted):
                raise DefinitionError(
                    f"parameter {signature.parameter(slot)!r} of {signature.task.describe()} is "
                    f"{spelled(wanted)}, but {need!r} gives {spelled(types[need])}"
                )


def check_skips(machine: Machine[Any, Any], graph: Graph, signatures: Mapping[str, Signature]) -> None:
    """A merge must take None for any need that a `when` can skip while the merge itself still runs."""
    skipped_by: dict[str, set[str]] = {}
    for name in in_order(machine, graph):
        upstream = [skipped_by.get(need, set()) for need in graph[name]]
        skipped_by[name] = set.intersection(*upstream) if upstream else set()
        signature = signatures[name]
        for slot, causes in enumerate(upstream):
            if causes - skipped_by[name] and not signature.form(slot).optional:
                raise DefinitionError(
                    f"parameter {signature.parameter(slot)!r} of {signature.task.describe()} must be "
                    f"annotated `| None`, because {graph[name][slot]!r} may be skipped"
                )
        if machine.states[name].when is not None:
            skipped_by[name].add(name)

"""The machines that a client or a runtime has met, each checked once."""

from typing import Any

from asyncflow.codec import Codec
from asyncflow.core.names import INPUT, check_name
from asyncflow.errors import DefinitionError, EncodingError, UsageError
from asyncflow.machine.machine import Machine
from asyncflow.machine.plan import Overrides, Plan


class Catalogue:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.hosted: dict[str, Machine[Any, Any]] = {}
        self.hosted_only = False
        self.overrides: Overrides = {}
        self.by_name: dict[str, Plan] = {}
        self._plans: dict[Machine[Any, Any], Plan] = {}

    def plan(self, machine: Machine[Any, Any]) -> Plan:
        if machine not in self._plans:
            plan = self._plans[machine] = Plan(machine, self.codec, self.hosted, self.overrides)
            if self.hosted.get(machine.name, machine) is machine:
                self.by_name[machine.name] = plan
        return self._plans[machine]

    def prepare(self, machine: Machine[Any, Any] | str, input: object) -> tuple[str, bytes, Plan | None]:
        """A machine's name, its input as stored, and its plan if it is known here."""
        name = machine.name if isinstance(machine, Machine) else machine
        if self.hosted_only and name not in self.hosted:
            raise UsageError(f"no other runtime can reach this store, and this one does not host {name!r}")
        if isinstance(machine, Machine):
            plan = self.plan(machine)
            if not plan.declared.states:
                raise DefinitionError(f"machine {machine.name!r} has no states; declare one with @machine.state")
            return machine.name, plan.encode_input(input), plan
        known = self.by_name.get(check_name(machine, "a machine's name"))
        try:
            if known is not None and input is None:
                return machine, known.encode_input(None), known
            data = self.codec.loose(input)
            if known is not None and (objection := known.objection(INPUT, data)):
                raise EncodingError(objection)
        except EncodingError as error:
            raise EncodingError(f"cannot start {machine!r} with this input: {error}") from None
        return machine, data, known

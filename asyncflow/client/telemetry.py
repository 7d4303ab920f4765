"""Where tracing and metrics plug in. With none given, none of this is called."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol

from asyncflow.machine.context import Current

if TYPE_CHECKING:
    from asyncflow.client.fleet import MachineStats

Outcome = Literal["done", "failed", "skipped", "cancelled", "suspended"]
"""How an attempt ended. A suspended one was stopped to be rerun, as by parking or a shutdown."""


class Telemetry(Protocol):
    def carrier(self) -> dict[str, str] | None:
        """The caller's trace context, to be stored with a run that it starts."""

    def attempt_began(
        self, machine: str, task: str, attempt: Current, carrier: dict[str, str] | None
    ) -> Callable[[Outcome, BaseException | None], None]:
        """Called in the attempt's own task, as is what it gives. Only a top-level state has a carrier."""

    def run_ended(self, machine: str, status: str) -> None: ...

    def store_seen(self, by: object, standing: "tuple[list[MachineStats], int] | None") -> None:
        """An open runtime's latest look at the store's runs and its count of workers, or None when it has none."""

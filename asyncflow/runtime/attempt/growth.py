"""What an attempt has asked to add. It takes effect with the attempt's success, or not at all."""

from collections.abc import Callable
from typing import Any

from asyncflow.core import records as r
from asyncflow.core.names import INPUT
from asyncflow.errors import DefinitionError, EncodingError, UsageError
from asyncflow.machine.event import Event
from asyncflow.machine.task import Task
from asyncflow.runtime.run.run import OwnedRun

Identify = Callable[[object], bytes | None]


class Pending:
    def __init__(self, run: OwnedRun, asker: str) -> None:
        self._nodes, self._plan, self._asker = run.state.nodes, run.plan, asker
        self.growth = r.Growth()
        self._names: set[str] = set()

    def add_branch(self, task: Task[..., Any], args: tuple[Any, ...], identify: Identify | None) -> None:
        signature = self._plan.signature(task)
        signature.check(len(args))
        identity = identify(args[0]) if identify else None
        self.growth.branches.append(r.AddBranch(signature.name, signature.encode(args), identity))

    def adopt(self, growth: r.Growth, identify: Identify | None) -> None:
        """Take on what a task on another list asked for. Only here can its items be told apart."""
        for branch in growth.branches:
            signature = self._plan.find(branch.task)
            identity = identify(signature.decode(branch.args[:1])[0]) if identify and signature else None
            self.growth.branches.append(r.AddBranch(branch.task, branch.args, identity))
        for added in growth.states:
            if added.name in self._names:
                raise self._taken(added.name)
            self._names.add(added.name)
        self.growth.states += growth.states
        self.growth.emits += growth.emits

    def add_state(
        self, name: str, task: Task[..., Any], args: tuple[Any, ...], needs: tuple[str, ...], output: str
    ) -> None:
        signature = self._plan.signature(task)
        if name in self._names or name in self._nodes or INPUT in (name, output):
            raise self._taken(name)
        if output in needs:
            raise DefinitionError(
                f"added state {name!r} needs {output!r}, its own output; give it another with output="
            )
        if not signature.accepts(len(args) + len(needs)):
            raise DefinitionError(
                f"added state {name!r} gives {len(args)} argument(s) and {len(needs)} need(s) to "
                f"{task.describe()}, which does not take that many"
            )
        self.growth.states.append(r.AddState(name, signature.name, signature.encode(args), needs, output))
        self._names.add(name)

    def emit(self, event: Event[Any], value: object) -> None:
        if event.name == INPUT:
            raise UsageError("a run's input cannot be emitted")
        try:
            data = self._plan.codec.encode(event.type, value)
        except EncodingError as error:
            raise EncodingError(f"event {event.name!r}, emitted by {self._asker!r}: {error}") from None
        self.growth.emits.append((event.name, data))

    def check_wait(self, events: list[Event[Any]]) -> None:
        names = {event.name for event in events}
        if self.growth.emits or any(added.output in names for added in self.growth.states):
            raise UsageError(
                f"state {self._asker!r} waits while what it emitted or added is still pending. That takes "
                f"effect only when it succeeds, so a reply could never come; emit from a task, and then wait"
            )

    def conflict(self) -> DefinitionError | None:
        """Another state may have added one of the names meanwhile."""
        return next((self._taken(name) for name in self._names if name in self._nodes), None)

    def _taken(self, name: str) -> DefinitionError:
        return DefinitionError(f"state {self._asker!r} added a state named {name!r}, but the run has one already")

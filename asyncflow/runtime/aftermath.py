"""What an attempt's failure means for the calls that it had made: which caused it, answered it, or fell with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from asyncflow.core.names import CALL
from asyncflow.core.reopening import failed_branches
from asyncflow.core.state import BRANCH, FAILED, STOPPED, WAIT, Node, RunState
from asyncflow.runtime import failures

if TYPE_CHECKING:
    from asyncflow.runtime.calls import Calls


class Aftermath:
    def __init__(
        self,
        state: RunState,
        node: Node,
        error: BaseException,
        calls: Calls | None,
        is_harmless: Callable[[Node], bool],
    ) -> None:
        self._state, self._node, self._calls, self._is_harmless = state, node, calls, is_harmless
        related = failures.related(error)
        origins = filter(None, map(failures.origin_of, related))
        self._origins = [origin for origin in origins if origin.path.startswith(node.path + CALL)]
        self._unwound = any(isinstance(each, BaseExceptionGroup) for each in related)
        self.passed_on = any((origin := failures.origin_of(leaf)) and not origin.own for leaf in failures.leaves(error))
        """It is a call's failure, and not the attempt's own."""
        handling = self._made_on_account_of(related)
        children = [child for child in state.children(node) if child.kind != BRANCH]
        self._answers = [child for child in children if child.path in handling]
        self._before = [child for child in children if child.path not in handling and not child.aside]
        self._last_call = max([child.added for child in self._before], default=0)
        self.compensation = next(filter(self._has_effects, self._answers), None)
        """A call that may have undone an earlier one."""
        if not any(map(self._has_effects, self._before)):
            self.compensation = None

    def _has_effects(self, call: Node) -> bool:
        return call.kind != WAIT and not self._is_harmless(call)

    def _made_on_account_of(self, errors: list[BaseException]) -> set[str]:
        """The calls made while one of them was being handled, or after the call that it came out of."""
        if (calls := self._calls) is None:
            return set()
        keys = [key for error in errors for key in calls.handlers.of(error)]
        if moments := [origin.calls_made for origin in self._origins if origin.caller == self._node.path]:
            keys += calls.keys.since(min(moments))
        matches = self._node.matches or {}
        return {matches.get(key, key) for key in keys}

    def reopen(self) -> tuple[str, ...]:
        """What was cancelled on the way out must go on in the next attempt, or that would wait for ever."""
        in_time = set(self._calls.in_time if self._calls else ())
        paths = [
            child.path
            for child in self._before + self._answers
            if child.abandoned and child.path not in in_time and (self._unwound or child.abandoned > self._last_call)
        ]
        paths += [origin.path for origin in self._origins if origin.own]
        paths += [join for join in self._raised_branches() if self._state.nodes[join].abandoned]
        return tuple(path for path in dict.fromkeys(paths) if path in self._state.nodes)

    def overtaken(self) -> list[str]:
        """A cancel from above may have stopped its calls, and then been overtaken by this failure."""
        calls = self._before + self._answers
        return [call.path for call in calls if call.cancelled and call.status == STOPPED and not call.abandoned]

    def released(self) -> tuple[str, ...]:
        return tuple(call.path for call in self._answers)

    def released_by_policy(self) -> tuple[str, ...]:
        """A `Retry` replays a call's recorded failure, and so takes the same way out as this attempt did."""
        if all(origin.own for origin in self._origins):
            return self.released()
        return tuple(call.path for call in self._answers if call.kind != WAIT and self._is_harmless(call))

    def causes(self) -> tuple[str, ...]:
        nodes = self._state.nodes
        calls = [nodes[origin.path] for origin in self._origins if not origin.own and origin.path in nodes]
        paths = [call.path for call in calls if call.kind == WAIT or (call.status == FAILED and call.kind != BRANCH)]
        return tuple(dict.fromkeys([*paths, *self._raised_branches().values()]))

    def _raised_branches(self) -> dict[str, str]:
        """For each fork one of whose results was raised, the first failure that the attempt has not acted on."""
        nodes, earliest = self._state.nodes, dict[str, int]()
        for origin in self._origins:
            if (branch := nodes.get(origin.path)) and branch.kind == BRANCH and branch.status == FAILED:
                since = min(branch.settled, self._last_call) if origin.streamed else 0
                earliest[branch.parent] = min(since, earliest.get(branch.parent, since))
        return {
            join: min(
                (each.settled, each.path) for each in failed_branches(self._state, nodes[join]) if each.settled >= since
            )[1]
            for join, since in earliest.items()
        }

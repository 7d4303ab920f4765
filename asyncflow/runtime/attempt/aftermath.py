"""What an attempt's failure means for the calls that it had made: which caused it, answered it, or fell with it."""

from collections.abc import Callable, Iterator, Set

from asyncflow.core.names import CALL
from asyncflow.core.reopening import failed_branches
from asyncflow.core.state import BRANCH, DONE, FAILED, STOPPED, WAIT, Node, RunState
from asyncflow.runtime.replay import failures


class Aftermath:
    def __init__(
        self,
        state: RunState,
        node: Node,
        related: list[BaseException],
        answers: Set[str],
        in_time: Set[str],
        is_harmless: Callable[[Node], bool],
    ) -> None:
        self._state, self._node, self._in_time, self._is_harmless = state, node, in_time, is_harmless
        failed_calls = filter(None, map(failures.call_of, related))
        self._failed_calls = [failed for failed in failed_calls if failed.path.startswith(node.path + CALL)]
        self._unwound = any(isinstance(each, BaseExceptionGroup) for each in related)
        self.passed_on = any(
            (failed := failures.call_of(leaf)) and not failed.own for leaf in failures.leaves(related[0])
        )
        """It is a call's failure, and not the attempt's own."""
        children = [child for child in state.children(node) if child.kind != BRANCH]
        self._answers = [child for child in children if child.path in answers]
        self._before = [child for child in children if child.path not in answers and not child.aside]
        self._last_call = max([child.added for child in self._before], default=0)
        self.compensation = next(filter(self._has_effects, self._answers), None)
        """A call that may have undone an earlier one."""
        if self.compensation is not None and not any(map(self._has_effects, self._earlier())):
            self.compensation = None

    def _earlier(self) -> Iterator[Node]:
        """What it had begun before the failure, and what its callers had finished."""
        yield from self._before
        node = self._node
        while node.parent:
            node = self._state.nodes[node.parent]
            if node.barrier is None:
                yield from (call for call in self._state.children(node) if call.status == DONE and not call.aside)

    def _has_effects(self, call: Node) -> bool:
        return call.kind != WAIT and not self._is_harmless(call)

    def reopen(self) -> tuple[str, ...]:
        """What was cancelled on the way out must go on in the next attempt, or that would wait for ever."""
        paths = [
            child.path
            for child in self._before + self._answers
            if child.abandoned
            and child.path not in self._in_time
            and (self._unwound or child.abandoned > self._last_call)
        ]
        paths += [failed.path for failed in self._failed_calls if failed.own]
        paths += [join for join in self._raised_branches() if self._state.nodes[join].abandoned]
        return tuple(path for path in dict.fromkeys(paths) if path in self._state.nodes)

    def overtaken(self) -> list[str]:
        """A cancel from above may have stopped its calls, and then been overtaken by this failure."""
        calls = self._before + self._answers
        return [call.path for call in calls if call.cancelled and call.status == STOPPED and not call.abandoned]

    def released(self) -> tuple[str, ...]:
        return tuple(call.path for call in self._answers)

    def harmless_answers(self) -> tuple[str, ...]:
        return tuple(call.path for call in self._answers if call.kind != WAIT and self._is_harmless(call))

    def replays_its_way_out(self) -> bool:
        """Whether the next attempt will meet the same recorded failure, and handle it as this one did."""
        return not all(failed.own for failed in self._failed_calls)

    def causes(self) -> tuple[str, ...]:
        nodes = self._state.nodes
        calls = [nodes[failed.path] for failed in self._failed_calls if not failed.own and failed.path in nodes]
        paths = [call.path for call in calls if call.kind == WAIT or (call.status == FAILED and call.kind != BRANCH)]
        return tuple(dict.fromkeys([*paths, *self._raised_branches().values()]))

    def _raised_branches(self) -> dict[str, str]:
        """For each fork one of whose results was raised, the first failure that the attempt has not acted on."""
        nodes, earliest = self._state.nodes, dict[str, int]()
        for failed in self._failed_calls:
            if (branch := nodes.get(failed.path)) and branch.kind == BRANCH and branch.status == FAILED:
                since = min(branch.settled, self._last_call) if failed.streamed else 0
                earliest[branch.parent] = min(since, earliest.get(branch.parent, since))
        return {
            join: min(
                (each.settled, each.path) for each in failed_branches(self._state, nodes[join]) if each.settled >= since
            )[1]
            for join, since in earliest.items()
        }

"""Finding a call's record in a state whose calls have been set aside, by `retry(rematch=True)` or after a failure.

A call with a default key goes to the oldest of those with the same task and arguments, and one with an explicit key to
the one that had that key. Each match is recorded, so that later reruns need not find it again.
"""

from collections.abc import Awaitable, Callable

from asyncflow.core import records as r
from asyncflow.core.names import CALL, INPUT
from asyncflow.core.state import Node
from asyncflow.runtime.replay import keys
from asyncflow.runtime.run.run import OwnedRun

Fits = Callable[[Node], Awaitable[bool]]
"""A further test, for a fork: whether its items are the recorded ones."""


class Matching:
    def __init__(self, run: OwnedRun, caller: Node) -> None:
        self._run, self._caller = run, caller
        self._aside: dict[str, dict[str, Node]] = {}
        """By label, or by path where the key was explicit."""
        for node in run.state.children(caller):
            if node.aside:
                path = keys.without_renewal(node.path)
                default = keys.parse(path, node)
                self._aside.setdefault(default[1] if default else path, {})[node.path] = node
        self._openings: dict[str, r.Opening] = {}

    async def path_of(self, fresh: r.Opening, label: str | None, fits: Fits | None) -> str:
        """Where the call is recorded, or is to be. `label` is None for an explicit key."""
        run, caller, path = self._run, self._caller, fresh.path
        if caller.matches and path in caller.matches:
            return caller.matches[path]
        holder = run.state.nodes.get(path)
        if holder is not None and not (holder.aside or holder.matched):
            return path
        found = await self._find(fresh, label, fits)
        if found is None and holder is None:
            return path
        matched = r.Matched(found or f"{path}{keys.RENEWED}{caller.renewed}", path.rpartition(CALL)[2])
        run.record(matched)
        return matched.path

    async def _find(self, fresh: r.Opening, label: str | None, fits: Fits | None) -> str | None:
        candidates = self._aside.get(label or fresh.path, {})
        for path, node in list(candidates.items()):
            if path not in self._openings:
                self._openings[path] = await self._run.recall(node.added)
            if path not in candidates or not self._is_like(node, self._openings[path], fresh, label):
                continue
            if (fits is None or await fits(node)) and path in candidates:
                del candidates[path]
                return path
        return None

    def _is_like(self, node: Node, stored: r.Opening, fresh: r.Opening, label: str | None) -> bool:
        by_arguments = label is not None
        plan, services = self._run.plan, self._run.services
        match stored, fresh:
            case r.Waiting(), r.Waiting():
                if label == "sleep" and stored.harmless:
                    return stored.length == fresh.length
                return node.needs == fresh.events or (node.received is not None and node.received[0] in fresh.events)
            case r.Spawned(), r.Spawned() if stored.task == fresh.task:
                child = services.catalogue.by_name.get(fresh.task)
                same = services.codec.form(child.types[INPUT]).same if child else services.codec.same
                return (
                    not by_arguments
                    or fresh.path.endswith(f"{CALL}{keys.REMOTE}#0")
                    or (stored.id == fresh.id and same((node.args or stored.args)[0], fresh.args[0]))
                )
            case r.Called(), r.Called() if stored.task == fresh.task:
                then, now, start = (node.args or stored.args, node.keywords), (fresh.args, fresh.keywords), 0
            case r.Forked(), r.Forked() if (stored.task, stored.tolerant, stored.quorum) == (
                fresh.task,
                fresh.tolerant,
                fresh.quorum,
            ):
                then, now, start = (node.args or stored.args, ()), (fresh.args, ()), 1
            case _:
                return False
        signature = plan.find(node.task)
        return not by_arguments or (signature is not None and signature.difference(then, now, start) is None)

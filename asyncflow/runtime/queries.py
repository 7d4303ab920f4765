"""`current().history`: questions about a run from inside it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from asyncflow.core import records as r
from asyncflow.core.names import BRANCH, CALL, FORK, INPUT, show
from asyncflow.core.state import OPEN
from asyncflow.history.events import HistoryEvent
from asyncflow.history.pages import HistoryPage
from asyncflow.history.queries import Named, Queries, name_of
from asyncflow.history.restore import stored_pages

if TYPE_CHECKING:
    from asyncflow.runtime.resident import Resident

_ENDINGS = (r.Done, r.Retrying, r.Failed, r.Skipped, r.Looped)


def _is_of(path: str, task: str, name: str) -> bool:
    """Whether `name` is the node's path or its task's name."""
    if not path:
        return False
    if name in (task, show(path)):
        return True
    key, is_branch, _ = path.rpartition(CALL)[2].partition(BRANCH)
    return not task and CALL in path and key.rpartition("#")[0] == (FORK + name if is_branch else name)


class RunQueries(Queries):
    def __init__(self, run: Resident) -> None:
        self._run = run

    async def _pages(self) -> AsyncGenerator[HistoryPage, None]:
        run = self._run
        await run.durable()
        async with contextlib.aclosing(stored_pages(run.task_list.read_strategy, run.source(run.stored))) as pages:
            async for page in pages:
                yield page

    def _concerns(self, event: HistoryEvent, state: str) -> bool:
        record = event.record
        task = "" if isinstance(record, r.Forked | r.Spawned) else getattr(record, "task", "")
        return _is_of(getattr(record, "path", ""), task, state)

    async def input(self) -> Any:
        return self._run.plan.read(INPUT, self._run.state.first[INPUT], Any)

    def _executing(self, name: str) -> int:
        now = self._run.host.clock.time()
        return sum(
            node.status == OPEN and node.barrier is None and (node.due or 0) <= now for node in self._named(name)
        )

    def _named(self, name: str) -> list[Any]:
        nodes = self._run.state.nodes
        return [nodes[path] for path in self._run.live if name in (nodes[path].task, show(path))]

    async def is_active(self, state: Named | str) -> bool:
        name = name_of(state)
        if any(node.barrier is None or show(node.path) == name for node in self._named(name)):
            return True
        await self.last_event(name)
        node = self._run.state.nodes.get(name)
        return node is not None and node.status == OPEN

    async def attempts(self, state: Named | str) -> int:
        name, ended = name_of(state), 0
        executing = self._executing(name)
        since = self._run.state.seq

        def visit(event: HistoryEvent) -> None:
            nonlocal ended
            ended += event.seq <= since and isinstance(event.record, _ENDINGS) and self._concerns(event, name)

        await self._scan(f"attempts({name!r})", visit)
        return ended + executing

"""`fork`: one branch for each item, and a join over them all."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from asyncflow.checks import at_least_one
from asyncflow.machine.context import context
from asyncflow.machine.partials import Target, for_branches
from asyncflow.machine.task import Task

if TYPE_CHECKING:
    from asyncflow.machine.partials import Branch

R = TypeVar("R")
Item = TypeVar("Item")


def _count(value: int | None, what: str) -> int | None:
    return None if value is None else at_least_one(value, f"a fork's {what}")


class Fork(Generic[R]):
    """Await it for a list in item order, or iterate it for results as they finish."""

    def __init__(
        self,
        task: Task[..., Any],
        items: Iterable[Any] | AsyncIterable[Any],
        shared: tuple[Any, ...],
        limit: int | None,
        return_exceptions: bool,
        quorum: int | None,
        identity: Callable[[Any], object] | None,
        key: str | None,
    ) -> None:
        if not isinstance(items, Iterable | AsyncIterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"a fork's items must be an iterable or an async iterable, not {type(items).__name__}")
        self.task, self.items, self.shared = task, items, shared
        self.limit, self.quorum = _count(limit, "limit"), _count(quorum, "quorum")
        self.return_exceptions, self.identity = bool(return_exceptions), identity
        self._join = context("fork").fork(self, key)

    def __await__(self) -> Generator[Any, None, list[R]]:
        return self._join.gather().__await__()

    def __aiter__(self) -> AsyncIterator[R]:
        return self._join.stream()


@overload
def fork(
    task: Branch[Item, R],
    items: Iterable[Item] | AsyncIterable[Item],
    *shared: Any,
    limit: int | None = None,
    return_exceptions: Literal[False] = False,
    quorum: int | None = None,
    identity: Callable[[Any], object] | None = None,
    key: str | None = None,
) -> Fork[R]: ...
@overload
def fork(
    task: Branch[Item, R],
    items: Iterable[Item] | AsyncIterable[Item],
    *shared: Any,
    limit: int | None = None,
    return_exceptions: bool,
    quorum: int | None = None,
    identity: Callable[[Any], object] | None = None,
    key: str | None = None,
) -> Fork[R | Exception]: ...
def fork(
    task: Target[Any],
    items: Iterable[Any] | AsyncIterable[Any],
    *shared: Any,
    limit: int | None = None,
    return_exceptions: bool = False,
    quorum: int | None = None,
    identity: Callable[[Any], object] | None = None,
    key: str | None = None,
) -> Fork[Any]:
    """Run `task(item, *shared)` for each item, pulling items as there is room.

    `limit` bounds the branches in progress. `quorum=n` gives the first n successes and cancels the
    rest. `identity` drops any item, first or added, whose `identity(item)` the join has seen.
    """
    task, shared = for_branches(task, shared, "fork")
    return Fork(task, items, shared, limit, return_exceptions, quorum, identity, key)

"""`transaction=`, as far as it needs no run."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any

from asyncflow.errors import UsageError
from asyncflow.machine.callables import is_async
from asyncflow.machine.context import context

Begin = Callable[[], AbstractAsyncContextManager[Any]]


class Runless:
    """What `current()` gives a transactional task that is called outside a run."""

    def __init__(self, connection: object) -> None:
        self.connection = connection

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(f"current().{name} works only inside a running state; start the machine with Runtime.run()")


RUNLESS: ContextVar[Runless | None] = ContextVar("asyncflow_runless", default=None)


def check_transaction(begin: Begin | None, fn: Callable[..., Any], pool: str | None) -> Begin | None:
    if begin is None:
        return None
    if not callable(begin) or isinstance(begin, AbstractAsyncContextManager):
        raise TypeError(
            f"transaction must be a function that opens one, such as engine.begin without the brackets, not {begin!r}"
        )
    if not is_async(fn):
        raise TypeError("transaction= gives an asynchronous connection, so the function must be `async def`")
    if pool is not None:
        raise TypeError("transaction= gives a connection on the runtime's loop, so it cannot go with pool=")
    return begin


@contextlib.asynccontextmanager
async def opened(begin: Begin, task: str) -> AsyncIterator[Any]:
    block: object = begin()
    if not isinstance(block, AbstractAsyncContextManager):
        if close := getattr(block, "cr_code", None) and getattr(block, "close", None):
            close()
        raise UsageError(
            f"transaction= of {task} gave {type(block).__name__}, which does not work in `async with`; "
            "use an asynchronous driver, and put @contextlib.asynccontextmanager on a function of your own"
        )
    async with block as connection:
        yield connection


async def transact_plainly(begin: Begin, task: str, call: Callable[[], Any]) -> Any:
    """Outside a run there is no key, so it is an ordinary transaction."""
    async with opened(begin, task) as connection:
        token = RUNLESS.set(Runless(connection))
        try:
            return await call()
        finally:
            RUNLESS.reset(token)


async def transact(*args: Any, **kwargs: Any) -> Any:
    """What an attempt calls in place of a transactional task's function."""
    return await context("transaction=").transact(args, kwargs)

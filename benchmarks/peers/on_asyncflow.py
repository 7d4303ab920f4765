"""asyncflow, with its default settings."""

import contextlib
import functools
from collections.abc import AsyncIterator

from asyncflow import Runtime
from benchmarks.machines import chain, fanout
from benchmarks.peers.workloads import Engine


@contextlib.asynccontextmanager
async def connect(address: str, callers: int) -> AsyncIterator[Engine]:
    async with Runtime(fanout, chain, store=address) as runtime:
        yield Engine(functools.partial(runtime.run, fanout), functools.partial(runtime.run, chain))

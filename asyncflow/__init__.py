"""Durable orchestration for asyncio."""

from asyncflow.reactors import (
    EagerReactor,
    LazyReactor,
    Reactor,
    ReactorPool,
    SimpleReactor,
    SimpleStream,
    Stream,
)

__all__ = [
    "EagerReactor",
    "LazyReactor",
    "Reactor",
    "ReactorPool",
    "SimpleReactor",
    "SimpleStream",
    "Stream",
]

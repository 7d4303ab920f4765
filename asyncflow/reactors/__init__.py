"""Reactors, pools of them, and the streams that run on them. They need no machine or store."""

from asyncflow.reactors.engine import Slot
from asyncflow.reactors.pool import ReactorPool
from asyncflow.reactors.reactor import EagerReactor, LazyReactor, Reactor, SimpleReactor
from asyncflow.reactors.stream import SimpleStream, Stream

__all__ = [
    "EagerReactor",
    "LazyReactor",
    "Reactor",
    "ReactorPool",
    "SimpleReactor",
    "SimpleStream",
    "Slot",
    "Stream",
]

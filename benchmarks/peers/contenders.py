"""Who takes part in the side-by-side run, on what store, and at what sizes."""

from collections.abc import Callable, Mapping

import attrs

from benchmarks.harness.bench import Bench, require
from benchmarks.peers import servers

Addresses = Callable[[], str]
"""Gives the address for each measurement."""

OUR_SIZES = {"fanout": 10_000, "many": 3000, "chain": 2000, "single": 500}
PEER_SIZES = {"fanout": 500, "many": 300, "chain": 300, "single": 60}
"""About a second's work: enough to hide the fixed cost of a run, and short of where long histories slow a peer."""


@attrs.frozen
class Contender:
    name: str
    driver: str
    prepare: Callable[[Bench], Addresses]
    modules: tuple[str, ...] = ()
    sizes: Mapping[str, int] = PEER_SIZES
    durable: bool = True

    @property
    def is_ours(self) -> bool:
        return self.driver == "on_asyncflow"

    def enter(self, bench: Bench) -> Addresses:
        """Raises `Unavailable` if it cannot run here."""
        require(*self.modules)
        return self.prepare(bench)


def fresh(kind: str) -> Callable[[Bench], Addresses]:
    def prepare(bench: Bench) -> Addresses:
        bench.store(kind)  # to learn now whether there can be one
        return lambda: bench.store(kind)

    return prepare


def shared(start: Callable[[Bench], str]) -> Callable[[Bench], Addresses]:
    def prepare(bench: Bench) -> Addresses:
        address = start(bench)
        return lambda: address

    return prepare


postgres = shared(lambda bench: bench.postgres.dsn)

CONTENDERS = (
    Contender("asyncflow, SQLite", "on_asyncflow", fresh("sqlite"), sizes=OUR_SIZES),
    Contender("asyncflow, PostgreSQL", "on_asyncflow", fresh("postgres"), sizes=OUR_SIZES),
    Contender("DBOS, SQLite", "on_dbos", fresh("sqlite"), ("dbos",)),
    Contender("DBOS, PostgreSQL", "on_dbos", postgres, ("dbos",)),
    Contender("LangGraph, SQLite", "on_langgraph", fresh("sqlite"), ("langgraph.checkpoint.sqlite",)),
    Contender("LangGraph, PostgreSQL", "on_langgraph", postgres, ("langgraph.checkpoint.postgres",)),
    Contender("Absurd, PostgreSQL", "on_absurd", shared(servers.absurd), ("absurd_sdk",)),
    Contender(
        "Restate",
        "on_restate",
        shared(servers.restate),
        ("restate", "hypercorn", "aiohttp"),
        PEER_SIZES | {"many": 600},
    ),
    Contender(
        "Temporal",
        "on_temporal",
        shared(servers.temporal),
        ("temporalio",),
        {"fanout": 1000, "many": 150, "chain": 500, "single": 30},
    ),
    Contender("asyncflow, memory", "on_asyncflow", fresh("memory"), sizes=OUR_SIZES, durable=False),
    Contender("LangGraph, no store", "on_langgraph", fresh("memory"), ("langgraph.graph",), durable=False),
)

"""One invocation's options, and the stores that it hands to measurements."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import attrs

from benchmarks.harness.probe import Target, measure
from tests.support import postgres

K = TypeVar("K")
T = TypeVar("T")

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


class Unavailable(Exception):
    """Something that a case needs is not installed. The case is left out, and the report says why."""


def require(*modules: str) -> None:
    for module in modules:
        try:
            found = find_spec(module)
        except ModuleNotFoundError:
            found = None
        if found is None:
            raise Unavailable(f"{module} is not installed")


@attrs.define(slots=False)
class Bench:
    quick: bool
    rounds: int
    tenfold: bool
    store_kind: str
    cleanup: contextlib.ExitStack
    """Closed after each case."""
    best_peer_rates: dict[str, float] = attrs.Factory(dict)
    """Steps a second by workload, once the `peers` suite has run."""

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="asyncflow-bench-"))
        self.cleanup.callback(shutil.rmtree, folder)
        return folder

    @functools.cached_property
    def postgres(self) -> postgres.Postgres:
        """Each case has a new server, so that no vacuum or checkpoint of one case falls on the next."""
        if reason := postgres.available():
            raise Unavailable(reason)
        server = self.cleanup.enter_context(postgres.Postgres(fsync=True))
        self.cleanup.callback(delattr, self, "postgres")
        return server

    def store(self, kind: str | None = None) -> str:
        """The URL of an empty store."""
        match kind or self.store_kind:
            case "memory":
                return "memory://"
            case "sqlite":
                return f"sqlite:///{self.folder()}/bench.db"
            case _:
                return self.postgres.url()

    @property
    def store_name(self) -> str:
        return STORES[self.store_kind]

    def interleave(self, contenders: Mapping[K, Callable[[], T]]) -> dict[K, list[T]]:
        """Each round gives every contender a turn, so that a slow spell on the machine falls on all of them."""
        samples: dict[K, list[T]] = {key: [] for key in contenders}
        for round in range(self.rounds):
            for key in reversed(list(contenders)) if round % 2 else contenders:
                samples[key].append(contenders[key]())
        return samples

    def once(self, target: Target, *args: object, on_uvloop: bool = True) -> Any:
        """Measure `target(store, *args)` on an empty store."""
        return measure(target, self.store(), *args, on_uvloop=on_uvloop)

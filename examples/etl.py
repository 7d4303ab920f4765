"""Extract batches of records, pseudonymise them on other cores, and load the result.

The slow step names a pool, and the runtime is told what that pool is. Change the line that sets `WORKERS` and
the same machine runs on a Dask cluster (`pip install distributed`).

    python examples/etl.py
"""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal

from asyncflow import Machine, ReactorPool, Runtime, SimpleReactor, fork


@dataclass(frozen=True)
class Sale:
    customer: str
    cents: int


BATCH = 25

etl = Machine[int, dict[str, int]]("etl")


@etl.state
async def extract(count: int) -> list[list[Sale]]:
    sales = [Sale(f"customer-{number % 4}", 100 + number) for number in range(count)]
    return [sales[start : start + BATCH] for start in range(0, count, BATCH)]


@etl.task(pool="cpu", timeout=300)
def pseudonymise(batch: list[Sale]) -> list[Sale]:
    # A worker finds this task by its name, so it must be at the top level of a module that workers can import.
    return [Sale(stretch(sale.customer), sale.cents) for sale in batch]


def stretch(name: str) -> str:
    """Deliberately slow. It holds the GIL, so threads would not help."""
    digest = name.encode()
    for _ in range(2000):
        digest = hashlib.sha256(digest).digest()
    return digest.hex()[:8]


@etl.state(needs=(extract,))
async def transform(batches: list[list[Sale]]) -> list[Sale]:
    return [sale for batch in await fork(pseudonymise, batches) for sale in batch]


@etl.state(needs=(transform,))
async def load(sales: list[Sale]) -> dict[str, int]:
    totals = Counter[str]()
    for sale in sales:
        totals[sale.customer] += sale.cents
    return totals


@contextlib.contextmanager
def processes() -> Iterator[Literal["process"]]:
    yield "process"


@contextlib.contextmanager
def dask_cluster() -> Iterator[Executor]:
    """A cluster on this computer.

    For one elsewhere, give `Client` its scheduler's address, and import the machine from a module that is
    installed there too.
    """
    from distributed import Client, LocalCluster

    # Even with no dashboard the scheduler serves HTTP, by default on a fixed port of every interface.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(  # type: ignore[no-untyped-call]
        host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None, scheduler_kwargs=scheduler
    )
    with cluster, Client(cluster) as client:  # type: ignore[no-untyped-call]
        yield client.get_executor()


WORKERS = processes  # or dask_cluster


async def main(on: Literal["process"] | Executor) -> None:
    async with (
        ReactorPool.bounded([SimpleReactor(2, on=on)]) as pool,
        Runtime(etl, store="memory://", pools={"cpu": pool}) as runtime,
    ):
        for customer, cents in (await runtime.run(etl, 200)).items():
            print(f"{customer}: {cents / 100:.2f}")


if __name__ == "__main__":
    with WORKERS() as workers:
        asyncio.run(main(workers))

"""The four workloads, the same for every engine. Each step does nothing but return a number."""

import importlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchmarks.harness.gauges import IN_FLIGHT, Stopwatch, check, for_each, sum_below

WORKLOADS = {
    "fanout": "one wide fork",
    "many": "many small runs",
    "chain": "steps in sequence",
    "single": "one small run at a time",
}
SHORT = 3
"""The steps in a small run."""


class Engine(NamedTuple):
    """What a driver's `connect(address, callers)` context manager gives."""

    fanout: Callable[[int], Awaitable[int]]
    """One run that sums the results of steps 0 to n - 1, which may all run at once."""
    chain: Callable[[int], Awaitable[int]]
    """One run of n steps, each adding one to the result of the last."""


async def steps_per_second(driver: str, address: str, workload: str, size: int) -> float:
    callers = IN_FLIGHT if workload == "many" else 1
    async with importlib.import_module(f"benchmarks.peers.{driver}").connect(address, callers) as engine:

        async def run_chain(length: int) -> None:
            check(await engine.chain(length), length)

        async def run_fanout(width: int) -> None:
            check(await engine.fanout(width), sum_below(width))

        run = run_fanout if workload == "fanout" else run_chain
        runs = [size] if workload in ("fanout", "chain") else [SHORT] * size
        # The warm-up fills pools of connections and threads.
        await for_each([SHORT] * max(3, min(size, callers // 4)), run, callers)
        with Stopwatch() as watch:
            await for_each(runs, run, callers)
    return sum(runs) / watch.timing.seconds

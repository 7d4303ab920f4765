"""Streams: throughput against aiometer and aiostream, and memory over a long lazy stream.

Run it with `python -m benchmarks.streams`. It exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import gc
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import aiometer
import aiostream
import psutil
import uvloop

from asyncflow import LazyReactor

IN_FLIGHT = 64
SPEED_GOAL = 3.0
GROWTH_GOAL = 2**20
"""Memory counts as constant if it grows by less than this after the first tenth of the stream."""


class Work:
    """Each call waits for one turn of the loop."""

    def __init__(self, count: int) -> None:
        self.to_come = count
        self.running = self.peak = 0

    async def double(self, number: int) -> int:
        self.to_come -= 1
        self.running += 1
        self.peak = max(self.peak, self.running)
        await self.pause()
        self.running -= 1
        return 2 * number

    def pause(self) -> Awaitable[None]:
        return asyncio.sleep(0)


class OverlappingWork(Work):
    """Each call waits until 64 are in flight."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.waiting: list[asyncio.Future[None]] = []

    def pause(self) -> Awaitable[None]:
        future = asyncio.get_running_loop().create_future()
        self.waiting.append(future)
        if len(self.waiting) == IN_FLIGHT or not self.to_come:
            for each in self.waiting:
                each.set_result(None)
            self.waiting.clear()
        return future


async def with_asyncflow(work: Work, count: int) -> int:
    async with LazyReactor(IN_FLIGHT) as reactor:
        return sum([value async for value in reactor.of(range(count)).then(work.double)])


async def with_aiometer(work: Work, count: int) -> int:
    async with aiometer.amap(work.double, range(count), max_at_once=IN_FLIGHT) as results:
        return sum([value async for value in results])


async def with_aiostream(work: Work, count: int) -> int:
    numbers = aiostream.stream.iterate(range(count))
    doubled = aiostream.stream.map(numbers, work.double, ordered=False, task_limit=IN_FLIGHT)
    async with doubled.stream() as results:
        return sum([value async for value in results])


CONTENDERS: dict[str, Callable[[Work, int], Awaitable[int]]] = {
    "asyncflow": with_asyncflow,
    "aiometer": with_aiometer,
    "aiostream": with_aiostream,
}


def check(holds: bool, complaint: str) -> None:
    if not holds:
        raise SystemExit(f"wrong result: {complaint}")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


async def throughput(kind: type[Work], count: int, rounds: int) -> bool:
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    peaks: dict[str, int] = {}
    # The contenders take turns, so that a busy spell on the machine falls on all of them.
    for _ in range(rounds):
        for name, contender in CONTENDERS.items():
            work = kind(count)
            gc.collect()
            began = time.perf_counter()
            total = await contender(work, count)
            rates[name].append(count / (time.perf_counter() - began))
            check(total == count * (count - 1), f"{name} summed to {total}")
            check(work.peak <= IN_FLIGHT, f"{name} had {work.peak} in flight")
            peaks[name] = work.peak

    print(f"{count:,} elements, at most {IN_FLIGHT} in flight, median of {rounds} rounds. {kind.__doc__}")
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, median in medians.items():
        spread = f"{min(rates[name]):,.0f} to {max(rates[name]):,.0f}"
        print(f"  {name:<10}{median:>10,.0f} elements/s  ({spread}; {peaks[name]} calls overlapped)")
    ours = medians.pop("asyncflow")
    rival = max(medians, key=medians.__getitem__)
    ratio = ours / medians[rival]
    print(f"  {ratio:.1f}x {rival}, the faster of the two; goal {SPEED_GOAL:g}x: {verdict(ratio >= SPEED_GOAL)}")
    return ratio >= SPEED_GOAL


async def memory(count: int) -> bool:
    process, sizes, total, seen = psutil.Process(), [], 0, 0
    began = time.perf_counter()
    async with LazyReactor(IN_FLIGHT) as reactor:
        async for value in reactor.of(range(count)).then(Work(count).double):
            total += value
            seen += 1
            if not seen % (count // 10):
                sizes.append(process.memory_info().rss)
    elapsed = time.perf_counter() - began
    check(seen == count and total == count * (count - 1), f"{seen} elements summed to {total}")

    growth = max(sizes) - sizes[0]
    print(f"{count:,} elements through a lazy stream in {elapsed:.0f} s")
    print("  resident MiB at each tenth:", *(f"{size / 2**20:.1f}" for size in sizes))
    print(
        f"  peak is {max(sizes) / sizes[0]:.3f}x the first, {growth / 2**10:,.0f} KiB more; "
        f"goal under {GROWTH_GOAL // 2**10:,} KiB: {verdict(growth < GROWTH_GOAL)}"
    )
    return growth < GROWTH_GOAL


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=20_000, help="in each round of the comparison")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", type=int, default=10_000_000, help="elements in the memory run")
    options = parser.parse_args()
    if min(options.elements, options.rounds, options.long // 10) < 1:
        parser.error("--elements and --rounds must be at least 1, and --long at least 10")
    # Memory goes first: what the comparison frees could hide growth.
    constant = await memory(options.long)
    fast = [await throughput(kind, options.elements, options.rounds) for kind in (Work, OverlappingWork)]
    return 0 if constant and all(fast) else 1


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))

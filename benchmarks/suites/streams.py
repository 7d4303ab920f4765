"""Streams: throughput against aiometer and aiostream, and memory over a long lazy stream."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterator

from asyncflow import LazyReactor
from benchmarks.harness.bench import Bench, require
from benchmarks.harness.gauges import Stopwatch, check, peak_megabytes, sum_below
from benchmarks.harness.probe import measure
from benchmarks.harness.report import Figure, Goal, Table

IN_FLIGHT = 64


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
    import aiometer

    async with aiometer.amap(work.double, range(count), max_at_once=IN_FLIGHT) as results:
        return sum([value async for value in results])


async def with_aiostream(work: Work, count: int) -> int:
    import aiostream

    numbers = aiostream.stream.iterate(range(count))
    doubled = aiostream.stream.map(numbers, work.double, ordered=False, task_limit=IN_FLIGHT)
    async with doubled.stream() as results:
        return sum([value async for value in results])


CONTENDERS: dict[str, Callable[[Work, int], Awaitable[int]]] = {
    "asyncflow": with_asyncflow,
    "aiometer": with_aiometer,
    "aiostream": with_aiostream,
}


async def throughput(name: str, kind: type[Work], count: int) -> float:
    await CONTENDERS[name](kind(IN_FLIGHT), IN_FLIGHT)
    work = kind(count)
    with Stopwatch() as watch:
        total = await CONTENDERS[name](work, count)
    check(total, 2 * sum_below(count))
    check(work.peak <= IN_FLIGHT, True, "whether the limit was kept")
    return count / watch.timing.seconds


async def growth(count: int) -> tuple[float, float]:
    """Elements a second, and how many megabytes the peak rose by after the first tenth."""
    total = seen = 0
    early, tenth = 0.0, count // 10
    with Stopwatch() as watch:
        async with LazyReactor(IN_FLIGHT) as reactor:
            async for value in reactor.of(range(count)).then(Work(count).double):
                total += value
                seen += 1
                if seen == tenth:
                    early = peak_megabytes()
    check((seen, total), (count, 2 * sum_below(count)), "the count and the sum")
    return count / watch.timing.seconds, watch.timing.megabytes - early


def stream_speed(bench: Bench) -> Iterator[Table]:
    require("aiometer", "aiostream")
    count = bench.size(20_000, 200)
    for kind in (Work, OverlappingWork):
        samples = bench.interleave(
            {name: functools.partial(measure, throughput, name, kind, count) for name in CONTENDERS}
        )
        ours, *others = (Figure.median(name, each, "elements/s") for name, each in samples.items())
        rival = max(others, key=lambda figure: figure.value)
        ratio = Figure(f"against {rival.name}, the faster", ours.value / rival.value, "x", Goal("at least", 3))
        yield Table(f"A stream of {count:,} with {IN_FLIGHT} in flight", [ours, *others, ratio], kind.__doc__ or "")


def stream_memory(bench: Bench) -> Iterator[Table]:
    count = bench.size(10_000_000, 1000)
    rate, grown = measure(growth, count)
    yield Table(
        f"{count:,} elements through a lazy stream",
        [
            Figure("growth in peak memory after the first tenth", grown, "MB", Goal("under", 1)),
            Figure("rate", rate, "elements/s"),
        ],
    )

"""Limits and priorities under a backlog, on three workers. The ledger is a file that the calls write themselves."""

import asyncio
import contextlib
import itertools
import os
import random
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import psutil

from asyncflow import Client, Machine, Runtime
from benchmarks.harness.bench import STORES, Bench
from benchmarks.harness.gauges import check, for_each, peak_megabytes
from benchmarks.harness.probe import Probe, measure
from benchmarks.harness.report import Figure, Goal, Table

WORKERS = 3
PLACES = 20
RATE = 200
LEASE = 2.0
TASK_SECONDS = 0.05

placed = Machine[str, None]("placed")
paced = Machine[str, None]("paced")
keyed = Machine[tuple[str, float], float]("keyed")


def note(ledger: str, what: str, pid: int | None = None) -> None:
    with open(ledger, "a") as file:
        file.write(f"{time.time()} {pid or os.getpid()} {what}\n")


def entries(ledger: str) -> list[tuple[float, int, str]]:
    lines = Path(ledger).read_text().splitlines() if Path(ledger).exists() else []
    return sorted((float(at), int(pid), what) for at, pid, what in map(str.split, lines))


@placed.state(limit=PLACES)
async def occupy(ledger: str) -> None:
    note(ledger, "begins")
    await asyncio.sleep(TASK_SECONDS)
    note(ledger, "ends")


@paced.state(rate=RATE)
async def tick(ledger: str) -> None:
    note(ledger, "begins")


@keyed.state(limit=1, per=lambda job: job[0])
async def take_key(job: tuple[str, float]) -> float:
    """Gives the seconds since it was started, except under the busy key, which it never gives back."""
    if job[0] == "busy":
        await asyncio.Event().wait()
    return time.time() - job[1]


async def serve(store: str, lease: float, until: Path | None = None) -> AsyncIterator[float]:
    """Yields its process id, and then its peak memory once there is a file at `until`."""
    async with Runtime(placed, paced, keyed, store=store, lease=lease, grace=0):
        yield os.getpid()
        while until is None or not until.exists():
            await asyncio.sleep(1)
        yield peak_megabytes()


async def enqueue(store: str, name: str, input: object, count: int) -> None:
    async with Client(store) as client:
        await for_each(range(count), lambda n: client.start(name, input, id=f"{name}-{n:07}"), 500)


async def finish(store: str, name: str, count: int) -> None:
    async with Client(store) as client:
        for n in (count - 1, *range(count)):
            await (await client.get(f"{name}-{n:07}")).result()


def in_progress(ledger: str) -> list[tuple[float, int]]:
    """From each moment, how many calls were. Those of a killed worker count until it was seen to be dead."""
    counts: dict[int, int] = {}
    steps = []
    for at, pid, what in entries(ledger):
        counts[pid] = 0 if what == "killed" else counts.get(pid, 0) + (1 if what == "begins" else -1)
        steps.append((at, sum(counts.values())))
    return steps


def drain(bench: Bench, kind: str, name: str, count: int, kills: int = 0) -> str:
    """Gives the ledger."""
    store, ledger, chance = bench.store(kind), str(bench.folder() / "ledger"), random.Random(1)
    measure(enqueue, store, name, ledger, count)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Probe(serve, store, LEASE)) for _ in range(WORKERS)]
        pids = [worker.answer() for worker in workers]
        for victim in (chance.randrange(WORKERS) for _ in range(kills)):
            time.sleep(chance.uniform(0, bench.size(1.5, 0.05)))
            workers[victim].kill()
            note(ledger, "killed", pids[victim])
            workers[victim] = stack.enter_context(Probe(serve, store, LEASE))
            pids[victim] = workers[victim].answer()
        measure(finish, store, name, count)
    return ledger


def limits(bench: Bench) -> Iterator[Table]:
    for kind in bench.size(list(STORES), ["sqlite"]):
        count, kills = bench.size((3000, 8), (25, 1))
        peak = max(calls for _, calls in in_progress(drain(bench, kind, "placed", count, kills)))
        check(peak <= PLACES, True, f"whether {peak} calls at once keep to the limit of {PLACES}")

        steps = in_progress(drain(bench, kind, "placed", count))
        steps = bench.size([step for step in steps if step[0] > steps[0][0] + 1], steps)  # the workers have opened
        used = sum(calls * (until - at) for (at, calls), (until, _) in itertools.pairwise(steps))
        share = 100 * used / (steps[-1][0] - steps[0][0]) / PLACES

        starts = [at for at, _, _ in entries(drain(bench, kind, "paced", bench.size(2000, 10)))]
        rate = (len(starts) - 1) / (starts[-1] - starts[0])
        most = max(sum(at <= other < at + 1 for other in starts[n : n + 2 * RATE]) for n, at in enumerate(starts))
        figures = [
            Figure(f"most calls at once, through {kills} kills", peak, "", Goal("at most", PLACES)),
            Figure(f"places in use, with calls of {1000 * TASK_SECONDS:g} ms", share, "%", Goal("at least", 90)),
            Figure(f"starts under a rate of {RATE}", rate, "a second", Goal("at least", 0.95 * RATE)),
            Figure("most starts in any one second", most, "", Goal("at most", 1.05 * RATE)),
        ]
        yield Table(f"A backlog of {count:,} runs under a limit of {PLACES}, on {STORES[kind]}", figures)


async def delays(store: str, priority: int, least: int, until_queued: str | None) -> list[float]:
    """Those of runs under keys of their own, in ms. They go on until that run waits, if one is named."""
    found: list[float] = []
    async with Client(store) as client:
        last = until_queued and await client.get(until_queued)
        while len(found) < least or (last and (await last.describe()).status != "waiting"):
            await asyncio.sleep(0.137 if least > 2 else 0.01)
            found.append(1000 * await client.run(keyed, (f"{priority} {len(found)}", time.time()), priority=priority))
    return found


def idle_share(pids: list[int], seconds: float) -> float:
    """That of a core which the busiest process used, in percent."""
    processes = [psutil.Process(pid) for pid in pids]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(seconds)
    return max(100 * (sum(each.cpu_times()[:2]) - was) / seconds for each, was in zip(processes, before, strict=True))


def busy_key(bench: Bench) -> Iterator[Table]:
    count, samples, pause = bench.size((1_000_000, 20, 5.0), (30, 2, 0.05))
    for kind in bench.size(list(STORES), ["sqlite"]):
        store, over = bench.store(kind), bench.folder() / "over"
        measure(enqueue, store, "keyed", ("busy", 0.0), count)
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(Probe(serve, store, 15.0, over)) for _ in range(WORKERS)]
            pids, began = [worker.answer() for worker in workers], time.monotonic()
            urgent = measure(delays, store, 1, samples, f"keyed-{count - 1:07}")
            queued = time.monotonic() - began
            time.sleep(pause)
            idle = idle_share(pids, 2 * pause)
            other = measure(delays, store, 0, samples, None)
            over.touch()
            megabytes = max(worker.answer() for worker in workers)
        slowest = f"the slowest of {len(urgent)} took {max(urgent):.0f} ms"
        figures = [
            Figure("until all were queued", queued, "s"),
            Figure(
                "meanwhile, a run of a higher priority begins in",
                statistics.median(urgent),
                "ms",
                Goal("at most", 50),
                slowest,
            ),
            Figure("then, the busiest worker's use of a core", idle, "%", Goal("under", 2)),
            Figure.median("then, a run of another key begins in", other, "ms", Goal("at most", 50)),
            Figure("the largest worker's peak memory", megabytes, "MB", Goal("at most", 150)),
        ]
        yield Table(f"{count:,} runs behind one key, on {STORES[kind]}", figures)


CASES = [limits, busy_key]

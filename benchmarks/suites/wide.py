"""The paths that the four workloads do not take."""

import functools
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from asyncflow import Machine, Runtime, wait
from benchmarks.harness.bench import Bench, require
from benchmarks.harness.gauges import Stopwatch, Timing, check, for_each, sum_below
from benchmarks.harness.probe import Probe, ProbeFailed, measure
from benchmarks.harness.report import Figure, Goal, Table, number
from benchmarks.machines import check_numbered, drain, listener, listening, one_run, stall
from benchmarks.peers.contenders import OUR_SIZES
from benchmarks.peers.workloads import WORKLOADS, steps_per_second
from benchmarks.suites import payloads, shapes

PAYLOADS = {"100 B": (100, 5000), "10 KB": (10_000, 500), "1 MB": (1_000_000, 5), "10 MB": (10_000_000, 1)}
"""Bytes in a value, and how many values."""

collector = Machine[int, int]("collector")


@collector.state
async def collect(count: int) -> int:
    return sum([await wait("number") for _ in range(count)])


async def signals_to_one(store: str, count: int) -> Timing:
    async with Runtime(collector, store=store) as runtime:
        run = await runtime.start(collector, count)
        with Stopwatch() as watch:
            await for_each(range(count), lambda each: run.signal("number", each))
            check(await run.result(), sum_below(count))
    return watch.timing


async def signals_to_many(store: str, count: int) -> Timing:
    async with Runtime(listener, store=store) as runtime:

        async def wake(each: int) -> None:
            await (await runtime.get(str(each))).signal("go", each)

        await for_each(range(count), lambda each: runtime.start(listener, id=str(each)))
        await listening.reach(count)
        with Stopwatch() as watch:
            await for_each(range(count), wake)
            await check_numbered(runtime, count)
    return watch.timing


def sizes(bench: Bench, usual: int) -> list[int]:
    size = bench.size(usual, min(usual, 10))
    return [size, 10 * size] if bench.tenfold else [size]


def rates(
    bench: Bench, name: str, usual: int, unit: str, run: Callable[[int], Timing], each: float = 1
) -> list[Figure]:
    """`name` has a place for the size, and each of that many counts as `each` units."""
    figures: list[Figure] = []
    for size in sizes(bench, usual):
        timing = run(size)
        rate, note = size * each / timing.seconds, f"peak {timing.megabytes:.0f} MB"
        if figures:
            note += f"; {number(figures[0].value / rate)}x the usual cost for each"
        figures.append(Figure(name.format(f"{size:,}"), rate, unit, note=note))
    return figures


def shape(bench: Bench, *names: str) -> Callable[[int], Timing]:
    return lambda size: bench.once(one_run, [f"{shapes.__name__}:{name}" for name in names], size, sum_below(size))


def values(bench: Bench) -> Iterator[Table]:
    require("pydantic")
    figures = []
    for kind, label in itertools.product(payloads.KINDS, bench.size(list(PAYLOADS), ["10 KB"])):
        size, count = PAYLOADS[label]
        run = functools.partial(bench.once, payloads.round_trips, kind, size)
        figures += rates(bench, f"{kind}: {{}} of {label}", count, "MB/s", run, size / 1e6)
    yield Table(f"Values returned by branches, stored and read back, on {bench.store_name}", figures)


def guarded_steps(bench: Bench) -> Iterator[Table]:
    figures = rates(bench, "{} branches", 5000, "steps/s", shape(bench, "guarded"), shapes.STEPS)
    remark = "Its goal is a ratio to the best peer: run the peers suite first, in the same command."
    if best := bench.best_peer_rates.get("many"):
        name, remark = "against the best peer's many small runs", ""
        figures.append(Figure(name, figures[0].value / best, "x", Goal("at least", 5)))
    yield Table(
        f"Branches of {shapes.STEPS} steps with retries and timeouts set, on {bench.store_name}", figures, remark
    )


def growth(bench: Bench) -> Iterator[Table]:
    yield Table(
        f"Other ways to fan out, on {bench.store_name}",
        [
            *rates(bench, "{} plain `def` branches", 10_000, "branches/s", shape(bench, "threaded")),
            *rates(bench, "{} `add_state`s feeding one end state", 100_000, "states/s", shape(bench, "added")),
            *rates(bench, "a join that grows from 1 to {}", 10_000, "branches/s", shape(bench, "growing")),
            *rates(bench, "{} child runs", 2000, "runs/s", shape(bench, "parent", "offspring")),
        ],
    )


def signals(bench: Bench) -> Iterator[Table]:
    yield Table(
        f"Signals, sent and consumed, on {bench.store_name}",
        [
            *rates(bench, "{} to one run", 5000, "signals/s", functools.partial(bench.once, signals_to_one)),
            *rates(bench, "one each to {} runs", 5000, "signals/s", functools.partial(bench.once, signals_to_many)),
        ],
    )


def recovery(bench: Bench) -> Iterator[Table]:
    def kill_and_recover(count: int) -> Timing:
        store = bench.store("sqlite")
        with Probe(stall, store, count) as doomed:
            doomed.answer()
        return measure(drain, store, count, 0)

    yield Table("Recovery after `kill -9`, on SQLite", rates(bench, "{} runs", 10_000, "runs/s", kill_and_recover))


def standard_loop(bench: Bench) -> Iterator[Table]:
    figures = []
    for workload in WORKLOADS:
        for size in sizes(bench, OUR_SIZES[workload]):
            standard, fast = (
                measure(steps_per_second, "on_asyncflow", bench.store(), workload, size, on_uvloop=on_uvloop)
                for on_uvloop in (False, True)
            )
            figures.append(
                Figure(f"{workload}, {size:,}", standard, "steps/s", note=f"{standard / fast:.0%} of uvloop")
            )
    yield Table(f"The standard asyncio loop, on {bench.store_name}", figures)


def python(cache: Path, *arguments: str, prints: str = "") -> float:
    """Milliseconds from starting an interpreter to its exit."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    with Stopwatch() as watch:
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode or prints not in done.stdout:
        raise ProbeFailed(f"python {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return 1000 * watch.timing.seconds


def start_up(bench: Bench) -> Iterator[Table]:
    cache = bench.folder()
    commands = {
        "bare": functools.partial(python, cache, "-c", "pass"),
        "import": functools.partial(python, cache, "-c", "import asyncflow"),
        "help": functools.partial(python, cache, "-m", "asyncflow", "--help", prints="Usage"),
    }
    for command in commands.values():
        command()  # compiles the bytecode, which an installed package has already
    samples = bench.interleave(commands)
    bare = Figure.median("the interpreter alone", samples["bare"], "ms")
    imports = [each - bare.value for each in samples["import"]]
    yield Table(
        "Start-up",
        [
            bare,
            Figure.median("`import asyncflow`, on top of that", imports, "ms", Goal("under", 150)),
            Figure.median("`python -m asyncflow --help`, in all", samples["help"], "ms"),
        ],
    )


CASES = [values, guarded_steps, growth, signals, recovery, standard_loop, start_up]

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

TYPED = """
from collections.abc import AsyncIterator
from typing import assert_type
from asyncflow.reactors import LazyReactor, ReactorPool, SimpleReactor, SimpleStream, Stream

async def load() -> int: return 1
async def show(number: int) -> str: return ""
def size(text: str) -> int: return 1
async def letters(text: str) -> AsyncIterator[bytes]: yield b""

async def add(total: float, number: int) -> float: return 0
async def words(text: str) -> list[bytes]: return []

async def main(simple: SimpleReactor, lazy: LazyReactor) -> None:
    assert_type(simple.react(load).then(show).then(size), SimpleStream[int])
    assert_type(lazy.react(load).retry(show).filter(size).limit(1), Stream[str])
    assert_type(await lazy.of([1]).then(lambda n: n / 2).batch(2), list[list[float]])
    assert_type(await lazy.of([1]).then(lambda n: show(n)).flat_map(letters).first(), bytes)
    assert_type(await lazy.of([1]).zip(lazy.of("a")), list[tuple[int, str]])
    assert_type(await lazy.of(["a"]).reduce(lambda total, text: total + len(text), 0), int)
    assert_type(lazy.of([1]).scan(add, 0.0), Stream[float])
    assert_type(lazy.of([1]).scan(lambda a, b: a + b), Stream[int])
    assert_type(lazy.of(["a"]).flat_map(words).on_fail(str), Stream[bytes | str])
    assert_type(lazy.of([1]).flat_map(lambda n: lazy.of(["a"])), Stream[str])
    assert_type(await lazy.of([1]).all_of(len), int)
    async for each in lazy.of([1]).merge(lazy.of("a")):
        assert_type(each, int | str)
    pool = ReactorPool.parallel(LazyReactor)
    assert_type(await pool.react(lambda reactor: reactor.react(load).then(show)), list[str])
    assert_type(await (await pool.slot()).call(show, 1), str)
    lazy.react(load).then(size)  # type: ignore[arg-type]
    simple.of([1]).limit(1)  # type: ignore[attr-defined]
"""


def python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, cwd=ROOT, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_runs():
    assert python("-W", "error", "examples/pools.py").splitlines() == [
        "bounded: 6 records saved, reactors: 2",
        "unbounded: 6 records saved, reactors: 4",
        "synchronous: 6 records saved, reactors: 1",
        "elastic: 6 records saved, reactors: 3",
    ]


def test_types_are_inferred_through_async_and_plain_functions(tmp_path):
    (program := tmp_path / "typed.py").write_text(TYPED)
    python("-m", "mypy", "--strict", "--follow-imports=silent", program)


def test_heavy_modules_are_imported_only_when_used():
    # The stub keeps the rest of asyncflow, and whatever that imports, out of the count.
    stub = "import sys, types; sys.modules['asyncflow'] = top = types.ModuleType('asyncflow')"
    loaded = python("-c", f"{stub}; top.__path__ = ['asyncflow']; import asyncflow.reactors; print(*sys.modules)")
    assert {"multiprocessing", "uvloop", "anyio"}.isdisjoint(loaded.split())

"""Memory, measured in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory")

PRELUDE = """
import asyncio, resource, sys
from asyncflow import EncodingError, Machine, RunFailed, Runtime, fork

m = Machine("m")

def peak_mb():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) // 1024
"""


def run(program, folder):
    source = PRELUDE + textwrap.dedent(program) + "\nasyncio.run(test())"
    done = subprocess.run([sys.executable, "-c", source], cwd=folder, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_iterating_a_gigabyte_of_results_holds_few_of_them(tmp_path):
    program = """
        @m.task
        async def big(n: int) -> str:
            await asyncio.sleep(0)
            return "x" * 100_000

        @m.state
        async def main() -> int:
            total = 0
            async for text in fork(big, range(10_000)):
                total += len(text)
            return total

        async def test():
            async with Runtime(m) as runtime:
                assert await runtime.run(m) == 10**9
            print(peak_mb())
    """
    assert int(run(program, tmp_path)) < 200
    (tmp_path / "asyncflow.db").unlink()


def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    program = """
        @m.task
        async def dive(depth: int) -> int:
            return await dive(depth + 1)

        @m.state
        async def main(value: list) -> int:
            return await dive(0) if value else 1

        async def refusal(call):
            try:
                await call
            except (EncodingError, RunFailed, ValueError) as error:
                return str(error)

        async def test():
            resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
            deep, bomb = [], ["x" * 1000]
            for _ in range(100_000):
                deep = [deep]
            for _ in range(40):
                bomb = [bomb, bomb]
            async with Runtime(m) as runtime:
                assert "32 MiB" in await refusal(runtime.start(m, ["x" * (200 << 20)]))
                assert "32 MiB" in await refusal(runtime.start(m, bomb))
                assert "200" in await refusal(runtime.start(m, deep))
                assert "2048" in await refusal(runtime.start(m, [], id="x" * (100 << 20)))
                assert "1000 deep" in await refusal(runtime.run(m, [1]))
                print(await runtime.run(m, []))
    """
    assert run(program, tmp_path) == "1\n"

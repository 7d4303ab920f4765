import importlib.util
import subprocess
import sys

import pytest

# A cluster starts threads, loops and a tracker process that it never ends, so it gets a process to itself.
SCRIPT = """
import asyncio, os, time, uuid
from distributed import Client, LocalCluster
from asyncflow.reactors import LazyReactor, ReactorPool

async def square(number):
    await asyncio.sleep(0)
    return number * number

async def main(client):
    async with ReactorPool.bounded([LazyReactor(4, on=client.get_executor())]) as pool:
        async with pool.borrow() as reactor:
            assert await reactor.of(range(5)).then(square).then(lambda n: -n) == [0, -1, -4, -9, -16]
            assert os.getpid() not in await reactor.react(os.getpid)
            assert len(set(await reactor.react(*[uuid.uuid4] * 4))) == 4, "like calls were merged"
            assert await reactor.of(["x"]).then(int).on_fail(type) == [ValueError]
            try:
                await reactor.of([0.5]).then(asyncio.sleep).block(timeout=0.05)
            except TimeoutError:
                print("timed out")
        slot = await pool.slot()
        print(await slot.call(square, 7))
        begun = []
        def note():
            begun.append(time.time())
        await asyncio.gather(*[slot.call(time.sleep, 0.5, on_start=note) for _ in range(3)])
        assert len(begun) == 3 and begun[2] - begun[0] > 0.25, "the third was queued behind two threads"
        slot.release()

if __name__ == "__main__":
    options = dict(host="127.0.0.1", dashboard_address=None, n_workers=1, threads_per_worker=2)
    # Even with no dashboard the scheduler serves HTTP, by default on a fixed port.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        asyncio.run(main(client))
"""


@pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs Dask")
def test_a_reactor_runs_on_a_dask_cluster(tmp_path):
    (script := tmp_path / "on_dask.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "timed out\n49\n"), done.stderr

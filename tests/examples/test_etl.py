import importlib.util
from pathlib import Path

import pytest

from asyncflow import ReactorPool, SimpleReactor
from asyncflow.testing import crash_test
from examples import etl


def totals(count):
    return {etl.stretch(f"customer-{n}"): sum(range(100 + n, 100 + count, 4)) for n in range(4)}


REPORT = [f"{customer}: {cents / 100:.2f}" for customer, cents in totals(200).items()]


@pytest.mark.asyncio(loop_factories=["asyncio"])
async def test_it_survives_a_crash_anywhere():
    async with ReactorPool.bounded([SimpleReactor(2, on="process")]) as pool:
        assert await crash_test(etl.etl, 30, pools={"cpu": pool}, patience=60) == totals(30)


def test_the_script(script):
    assert script("etl.py") == REPORT


@pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs Dask")
def test_the_script_runs_on_dask_with_one_line_changed(script, tmp_path):
    source = Path(etl.__file__).read_text()
    assert source.count("WORKERS = processes") == 1
    (changed := tmp_path / "etl.py").write_text(source.replace("WORKERS = processes", "WORKERS = dask_cluster"))
    assert script(changed, may_leave=["dask-scratch-space"]) == REPORT

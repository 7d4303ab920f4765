from collections import Counter
from dataclasses import asdict

import pytest

from asyncflow import RunFailed
from asyncflow.testing import crash_test
from examples import warehouse, warehouse_flux

SUMMARY = "order-17: 75 kg in 8 bags"

either = pytest.mark.parametrize("example", [warehouse, warehouse_flux], ids=["fork", "flux"])


@either
@pytest.mark.parametrize(("weight", "bags"), [(0, []), (7, [7]), (20, [10, 10]), (25, [10, 10, 5])])
async def test_an_order_is_split_into_bags(asyncflow_runtime, example, weight, bags):
    runtime = await asyncflow_runtime(example.warehouse)
    manifest = await runtime.run(example.warehouse, example.Order("o", weight, 10))
    labels = [{"tracking": f"parcel/o/bag-{number}", "weight": kg} for number, kg in enumerate(bags, 1)]
    assert asdict(manifest) == {"order": "o", "weight": weight, "labels": labels}


@either
async def test_a_bag_must_hold_something(asyncflow_runtime, example):
    runtime = await asyncflow_runtime(example.warehouse)
    with pytest.raises(RunFailed, match="cannot be split"):
        await runtime.run(example.warehouse, example.Order("o", 5, 0))


@either
async def test_it_survives_a_crash_anywhere(example):
    manifest = await crash_test(example.warehouse, example.Order("o", 15, 10))
    assert [label.weight for label in manifest.labels] == [10, 5]


@pytest.mark.parametrize("name", ["warehouse.py", "warehouse_flux.py"])
def test_the_script(script, name):
    assert script(name)[-1] == SUMMARY


def test_the_script_resumes_after_sigkill(script):
    *lines, summary = script("warehouse.py", "--crash")
    assert summary == SUMMARY
    (killed,) = [number for number, line in enumerate(lines) if "SIGKILL" in line]
    before, after = lines[:killed], lines[killed + 1 :]
    assert [line.split()[0] for line in before if "bag-5" in line] == ["created", "packed"]
    assert [line.split()[0] for line in after if "bag-5" in line] == ["shipped"]
    steps = Counter(before + after)
    assert len(steps) == 8 * 3 + 1
    assert steps.total() - len(steps) <= 3, "more ran again than the one step of each branch in progress"

"""Values and listed exceptions on their way through a run, and through its rerun."""

import json
import subprocess
import sys
from datetime import datetime
from typing import Literal

import attrs
import numpy as np
import pydantic
import pytest
from numpy.typing import NDArray

from asyncflow import Event, Machine, fork, wait


async def rerun(start, machine, input=None, between=lambda: None):
    """Its result, where another runtime takes over at its wait for "go"."""
    first = await start(machine)
    run = await first.start(machine, input)
    await run.until_waiting()
    await first.__aexit__(None, None, None)
    between()
    run = await (await start(machine)).get(run.id)
    await run.signal("go")
    return await run.result()


async def test_a_rerun_does_not_ask_a_validator_again(start, tmp_path):
    class Scan(pydantic.BaseModel):
        file: pydantic.FilePath

    machine, file = Machine("scans"), tmp_path / "page.png"

    @machine.task
    async def look(scan: Scan) -> Scan:
        return scan

    @machine.state
    async def main(scan: Scan) -> str:
        [seen] = await fork(look, [scan])
        await wait("go")
        return (await look(seen)).file.name

    file.touch()
    assert await rerun(start, machine, Scan(file=file), file.unlink) == "page.png"


async def test_a_converter_runs_once_on_the_way_to_another_task_list(start):
    @attrs.frozen
    class Price:
        cents: int = attrs.field(converter=lambda euros: euros * 100)

    machine = Machine("prices")

    @machine.task(task_list="elsewhere")
    async def read(price: Price) -> int:
        return price.cents

    @machine.state
    async def main(price: Price) -> int:
        return await read(price)

    assert await (await start(machine)).run(machine, Price(2)) == 200


class Change(pydantic.BaseModel):
    size: Literal["small", "large"] | None = None
    note: str | None = None


@pytest.mark.parametrize("event", ["change", Event("change", Change)], ids=["by name", "typed"])
async def test_a_signalled_model_arrives_as_it_stands_and_its_history_is_plain(start, event):
    machine = Machine("changes")

    @machine.state
    async def main() -> dict:
        change = await wait(Event("change", Change))
        return {name: getattr(change, name) for name in change.model_fields_set}

    run = await (await start(machine)).start(machine)
    await run.signal(event, Change.model_construct(size="huge"))
    assert await run.result() == {"size": "huge"}
    shown = repr([event.value async for event in run.history()])
    assert "huge" in shown
    assert "$" not in shown


async def test_arrays_and_folds_are_the_same_arguments_on_a_rerun(start):
    machine, calls = Machine("numbers"), []

    @machine.task
    async def mean(grid: NDArray[np.float64], at: datetime) -> float:
        calls.append(at.fold)
        return grid.mean()

    @machine.state
    async def main(grid: np.ndarray) -> float:
        result = await mean(grid.T, datetime(2026, 11, 1, 1, 30, fold=1))
        await wait("go")
        return result

    assert (await rerun(start, machine, np.eye(2)), calls) == (0.5, [1])


async def test_libraries_exceptions_are_caught_as_themselves_on_a_rerun(start):
    machine = Machine("libraries")

    @machine.task(raises=(ValueError, subprocess.SubprocessError))
    def fail(how: str) -> None:
        if how == "json":
            json.loads("{")
        if how == "pydantic":
            Change(size="huge")
        subprocess.run([sys.executable, "-c", "print(end='out'); exit(3)"], check=True, capture_output=True)

    @machine.state
    async def main() -> list:
        with pytest.raises(json.JSONDecodeError) as syntax:
            await fail("json")
        with pytest.raises(pydantic.ValidationError) as invalid:
            await fail("pydantic")
        with pytest.raises(subprocess.CalledProcessError) as exited:
            await fail("process")
        await wait("go")
        return [
            syntax.value.pos,
            invalid.value.errors()[0]["input"],
            exited.value.returncode,
            exited.value.stdout.decode(),
        ]

    assert await rerun(start, machine) == [1, "huge", 3, "out"]

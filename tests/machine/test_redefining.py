"""Machines, states and tasks that are defined again, as in a notebook."""

import pytest

from asyncflow import DefinitionError, Machine, Runtime, UsageError, wait
from asyncflow.testing import VirtualClock
from tests.support.tapped import Tapped

SCALE = """
@library.task
async def scale(n: int) -> int:
    return n * {}
"""
BEGIN = """
@m.state
async def begin(n: int) -> int:
    if n < 0:
        await wait("go")
    return await scale(n) + {}
"""


class Notebook:
    def __init__(self):
        self.m, self.library = Machine("m"), Machine("library")
        self.names = {"__name__": "__main__", "m": self.m, "library": self.library, "wait": wait}
        self.run(SCALE.format(2))
        self.run(BEGIN.format(0))

    def run(self, cell):
        exec(cell, self.names)


@pytest.fixture
def notebook():
    return Notebook()


async def test_an_open_runtime_runs_the_code_of_a_cell_that_was_run_again(start, notebook):
    runtime, alias = await start(notebook.m, notebook.library), notebook.names["scale"]
    assert await runtime.run(notebook.m, 1) == 2
    await (waiting := await runtime.start(notebook.m, -1)).until_waiting()
    notebook.run(SCALE.format(100))
    await waiting.signal("go")
    assert await waiting.result() == -100
    assert await alias(1) == 100
    notebook.run(BEGIN.format(5))
    assert await runtime.run("m", 1) == 105


async def test_an_open_runtime_takes_on_a_new_graph_once_it_is_sound(start, notebook):
    runtime = await start(notebook.m, notebook.library)
    notebook.run("@m.state(needs=begin)\ndef shout(text: str) -> str: return text.upper()")
    for machine in (notebook.m, "m"):
        with pytest.raises(DefinitionError, match="'begin' gives int"):
            await runtime.run(machine, 1)
    notebook.run("@m.state\ndef begin(text: str) -> str: return text * 2")
    assert await runtime.run(notebook.m, "ha") == "HAHA"
    notebook.run("@m.task\ndef shout(text: str) -> str: return text.upper()")
    assert await runtime.run(notebook.m, "ha") == "haha"


async def test_a_cell_with_a_class_can_be_run_again(start, notebook):
    cell = """
import dataclasses
@dataclasses.dataclass
class Scaler:
    by: int
    @library.task
    async def scale(self, n: int) -> int:
        return n * self.by * {}
scale = Scaler(3).scale
"""
    runtime = await start(notebook.m, notebook.library)
    for factor in (1, 10):
        notebook.run(cell.format(factor))
        assert await runtime.run(notebook.m, 1) == 3 * factor


async def test_a_cell_that_is_refused_changes_nothing(start, notebook):
    with pytest.raises(DefinitionError, match="when must be"):
        notebook.run(BEGIN.format(5).replace("@m.state", "@m.state(when=3)"))
    assert await (await start(notebook.m, notebook.library)).run(notebook.m, 1) == 2


async def test_what_an_open_runtime_cannot_take_on_is_refused(start, notebook):
    runtime = await start(notebook.m, notebook.library)
    with pytest.raises(UsageError, match=r"another definition of machine 'm'.*new Runtime"):
        await runtime.start(Notebook().m, 1)
    notebook.run(SCALE.format(3).replace("library.task", "library.task(task_list='gpu')"))
    with pytest.raises(UsageError, match=r"'gpu'.*new Runtime"):
        await runtime.start(notebook.m, 1)


def test_a_name_is_not_taken_over_within_a_module_or_by_another(notebook):
    with pytest.raises(DefinitionError, match="already has a task or state named 'scale'"):
        notebook.run(SCALE.format(3) + SCALE.format(4))
    with pytest.raises(DefinitionError, match="already has a task or state named 'scale'"):
        exec(SCALE.format(5), {**notebook.names, "__name__": "other"})


HOLD = """
@m.task(limits=[Limit("seats", at_once={}, local={})])
async def hold(n: int) -> None:
    await sleep(10)

@m.state
async def begin(n: int) -> None:
    await fork(hold, range(n))
"""


@pytest.mark.parametrize("local", [False, True])
async def test_an_open_runtime_takes_on_a_limits_new_number(start, notebook, local):
    notebook.run("from asyncflow import Limit, fork, sleep" + HOLD.format(1, local))
    zero = (clock := VirtualClock()).time()
    runtime = await start(notebook.m, clock=clock, park_after=0)
    await (queued := await runtime.start(notebook.m, 4)).until_waiting()
    notebook.run(HOLD.format(4, local))
    await queued.result()
    assert clock.time() - zero == 10
    notebook.run(HOLD.format(2, local))
    await runtime.run(notebook.m, 4)
    assert clock.time() - zero == 30
    notebook.run(HOLD.format(3, local).replace("hold", "other"))
    with pytest.raises(DefinitionError, match="two limits are named 'seats'"):
        await runtime.start(notebook.m, 4)


async def test_a_first_state_that_gains_a_limit_has_its_runs_claimed_in_line(notebook):
    ordered = set()

    async def poll(poll, real):
        ordered.update(poll.ordered)
        return await real()

    async with Runtime(notebook.m, notebook.library, store=Tapped("memory://", poll=poll)) as runtime:
        notebook.run(BEGIN.format(0).replace("@m.state", "@m.state(limit=1)"))
        assert await runtime.run(notebook.m, 1) == 2
    assert ordered == {"m"}

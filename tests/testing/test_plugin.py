"""The plugin as another project meets it: through its entry point, in a pytest process of its own."""

import os
import subprocess
import sys

import pytest

SUITE = """
import asyncio

import pytest
import pytest_asyncio

from asyncflow import Machine, UsageError, sleep

machine, opened = Machine("nap"), []

@machine.state
async def nap(hang: bool) -> str:
    await (asyncio.Event().wait() if hang else sleep(30 * 86400))
    return "rested"

@pytest_asyncio.fixture
async def runtime(asyncflow_runtime):
    runtime = await asyncflow_runtime(machine)
    yield runtime
    assert await runtime.run(machine, False) == "rested"

MARK
async def test_clock(asyncflow_runtime, asyncflow_clock):
    opened.append(runtime := await asyncflow_runtime(machine))
    run = await runtime.start(machine, False)
    await asyncflow_clock.advance(30 * 86400)
    assert (await run.describe()).status == "completed"

MARK
async def test_in_a_fixture_of_the_users(runtime):
    opened.append(runtime)
    assert [info async for info in runtime.runs()] == []

@pytest.mark.asyncio(loop_scope="module")
async def test_on_a_wider_loop_with_a_state_left_running(asyncflow_runtime):
    opened.append(runtime := await asyncflow_runtime(machine, store="sqlite:///own.db"))
    await runtime.start(machine, True)

@pytest.mark.asyncio(loop_scope="module")
async def test_all_were_closed():
    assert asyncio.all_tasks() == {asyncio.current_task()}
    for runtime in opened:
        with pytest.raises(UsageError, match="not open"):
            await runtime.start(machine, False)

MARK
async def test_crashes(asyncflow_crash_test):
    assert await asyncflow_crash_test(machine, False) == "rested"
"""

BYSTANDER = """
import sys

def test_nothing_was_imported(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("asyncflow")
    assert not {"asyncflow", "pytest_asyncio"} & sys.modules.keys()

def test_the_fixtures_need_no_async_plugin(asyncflow_runtime):
    import asyncio
    from asyncflow import Machine

    machine = Machine("one")
    machine.state(lambda: 1, name="one")

    async def main():
        return await (await asyncflow_runtime(machine)).run(machine)

    assert asyncio.run(main()) == 1
"""


def run_pytest(folder, suite, *options):
    (folder / "test_suite.py").write_text(suite)
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "asyncflow", *options]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


@pytest.mark.parametrize(("mode", "mark"), [("strict", "@pytest.mark.asyncio"), ("auto", "")])
def test_the_fixtures_work_under_pytest_asyncio(tmp_path, mode, mark):
    options = ["-p", "asyncio", f"--asyncio-mode={mode}", "-o", "asyncio_default_fixture_loop_scope=function"]
    assert "5 passed" in run_pytest(tmp_path, SUITE.replace("MARK", mark), *options)


def test_a_suite_without_pytest_asyncio_pays_nothing(tmp_path):
    assert "2 passed" in run_pytest(tmp_path, BYSTANDER)

import subprocess
import sys
from pathlib import Path

import asyncflow
import asyncflow.testing

PROMISED = """
    Machine Task Event Retry Runtime Client Run
    fork sleep wait child timeout patched add_branch add_state emit again current progress resource Schedule
    TaskList ReadAllEvents ReadFirstPage HistorySource HistoryPage
    SimpleReactor EagerReactor LazyReactor ReactorPool
    DefinitionError EncodingError IncompleteHistory PoolError ReplayMismatch RunCancelled RunConflict RunFailed
    RunFinished RunNotFound Skip StrategyError TaskFailed WaitTimeout
"""


def test_the_public_names_import():
    assert set(PROMISED.split()) <= set(asyncflow.__all__)
    assert {"VirtualClock", "crash_test"} <= set(asyncflow.testing.__all__)
    for module in (asyncflow, asyncflow.testing):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_calls_type_check_or_not_as_marked():
    here = Path(__file__).parent
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", here / "calls.py"]
    done = subprocess.run(command, cwd=here.parents[1], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def script(tmp_path_factory):
    """Runs an example from an empty folder, which it must leave empty, and gives the lines that it printed."""

    def script(name, *arguments, may_leave=()):
        folder = tmp_path_factory.mktemp("cwd")
        command = [sys.executable, EXAMPLES / name, *arguments]
        environment = {**os.environ, "TMPDIR": str(folder)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=100)
        assert (done.returncode, done.stderr) == (0, "")
        assert {path.name for path in folder.iterdir()} <= set(may_leave)
        return done.stdout.splitlines()

    return script

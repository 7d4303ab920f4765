import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import postgres

SUITES = [
    "queues",
    "scale",
    "waiting",
    "talking",
    "history",
    "pools",
    "fleet",
    "backlog",
    "forks",
    "spread",
    "costs",
    "wide",
    "values",
    "operating",
    "overhead",
]


def test_the_suites_that_need_no_peers_run_and_check_their_results(tmp_path):
    pytest.importorskip("uvloop")
    results = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "--quick", "--json", results, *SUITES]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("Every result was checked.\n")
    suites = json.loads(results.read_text())["suites"]
    assert list(suites) == SUITES
    for name, tables in suites.items():
        assert tables or (name in ("queues", "fleet") and postgres.available())
        assert all(table["figures"] and f"### {table['title']}" in done.stdout for table in tables)

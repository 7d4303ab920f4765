import subprocess
import sys
from pathlib import Path


def test_the_example_reads_other_pages_under_each_strategy_for_one_result():
    root = Path(__file__).parents[2]
    command = [sys.executable, "-W", "error", "-m", "examples.strategies"]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    *parts, _ = output.split("result: 19\n")
    assert [part.partition("asking")[0].count("page [") for part in parts] == [3, 1, 2]
    assert ["it was 5" in part for part in parts] == [True, False, True]

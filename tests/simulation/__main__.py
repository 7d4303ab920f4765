"""`python -m tests.simulation FIRST COUNT` plays a range of seeds, and fails if any of them does."""

import argparse
import gc
import sys
import time

from tests.simulation.scenario import Scenario, Violation

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("first", type=int)
parser.add_argument("count", type=int)
parser.add_argument("--trace", action="store_true", help="print each seed's program and all that happened to it")
options = parser.parse_args()

began, failed = time.perf_counter(), 0
for seed in range(options.first, options.first + options.count):
    if seed % 100 == 0:
        gc.collect()  # the collector is off while a seed plays, so it never gets to the older generations
    scenario, report = Scenario(seed), None
    try:
        scenario.play()
    except Violation as violation:
        failed, report = failed + 1, str(violation)
    except BaseException as error:
        error.add_note(f"in seed {seed}")
        raise
    if options.trace:
        print(scenario.story())
    if report:
        print(report, flush=True)
each = (time.perf_counter() - began) / max(options.count, 1)
print(f"{options.count - failed} of {options.count} seeds passed, at {each * 1000:.0f} ms each")
sys.exit(bool(failed))

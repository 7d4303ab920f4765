"""`python -m tests.simulation FIRST COUNT` plays a range of seeds, and fails if any of them does."""

import argparse
import functools
import gc
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.playing import play
from tests.simulation.scenario import WORKLOADS

_STRETCH = 100
"""The seeds that a process is given at a time."""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--trace", action="store_true", help="print each seed's program and all that happened to it")
    parser.add_argument("--only", help=f"what every seed plays: some of {','.join(WORKLOADS)}")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes play, or 0 for one on each core")
    options = parser.parse_args()

    gc.freeze()  # or each collection would go over all that has been imported
    seeds = range(options.first, options.first + options.count)
    stretches = [seeds[start : start + _STRETCH] for start in range(0, len(seeds), _STRETCH)]
    player = functools.partial(play, only=options.only, trace=options.trace)
    began, failed, spent = time.perf_counter(), 0, 0.0
    with ProcessPoolExecutor(options.jobs or None) as pool:
        for lines, failures, seconds in (map if options.jobs == 1 else pool.map)(player, stretches):
            failed, spent = failed + failures, spent + seconds
            for line in lines:
                print(line, flush=True)
    each, whole = spent / max(len(seeds), 1) * 1000, time.perf_counter() - began
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed in {whole:.0f} s, at {each:.0f} ms of CPU each")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Measure asyncflow against its goals, and print Markdown tables. It exits with 1 if a measurement fails."""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import platform
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from benchmarks.harness.bench import STORES, Bench, Unavailable
from benchmarks.harness.probe import ProbeFailed
from benchmarks.harness.report import Table

SUITES = (
    "peers",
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
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"all, or some of {', '.join(SUITES)}; the default is the first two")
    add("--case", action="append", metavar="NAME", help="only this case of the suites; may be repeated")
    add("--rounds", type=int, help="how many samples a median has (default: 3); the longest cases run once")
    add("--store", choices=STORES, default="sqlite", help="for the scale, waiting, talking, pools and wide suites")
    add("--tenfold", action="store_true", help="run the wide suite at ten times its usual sizes as well")
    add("--quick", action="store_true", help="tiny sizes and one round, to see that it all works")
    add("--strict", action="store_true", help="exit with 1 if a goal is missed, too")
    add("--json", type=Path, metavar="FILE", help="write the results here as well")
    options = parser.parse_args()
    if unknown := set(options.suites) - {"all", *SUITES}:
        parser.error(f"no suite is called {', '.join(sorted(unknown))}; choose from all, {', '.join(SUITES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    names = SUITES if "all" in options.suites else options.suites or SUITES[:2]
    suites = {name: importlib.import_module(f"benchmarks.suites.{name}").CASES for name in names}
    known = [case.__name__ for cases in suites.values() for case in cases]
    if unknown := set(options.case or ()) - set(known):
        parser.error(f"no case is called {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    wanted = options.case or known
    options.cases = {name: [case for case in cases if case.__name__ in wanted] for name, cases in suites.items()}
    return options


def say(text: str) -> None:
    print(text, end="\n\n", flush=True)


def run_suite(bench: Bench, cases: list[Callable[[Bench], Iterator[Table]]], failed: list[str]) -> Iterator[Table]:
    for case in cases:
        try:
            with bench.cleanup:
                yield from case(bench)
        except Unavailable as reason:
            say(f"Left out: {case.__name__} ({reason}).")
        except ProbeFailed as failure:
            failed.append(case.__name__)
            say(f"FAILED: {case.__name__}\n\n```\n{failure}\n```")


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that servers stop and files go
    # A forked process shares its imports, which is quick but would flatter figures of memory.
    multiprocessing.set_start_method("forkserver" if options.quick else "spawn")
    multiprocessing.set_forkserver_preload(["asyncflow", "benchmarks.harness.bench"])
    rounds = options.rounds or (1 if options.quick else 3)
    bench = Bench(options.quick, rounds, options.tenfold, options.store, contextlib.ExitStack())
    setting = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    say(f"{setting}. Rounds: {rounds}." + (" Tiny sizes: the figures mean nothing." if options.quick else ""))

    results: dict[str, list[Table]] = {}
    failed: list[str] = []
    for name, cases in options.cases.items():
        say(f"## {name}")
        began, results[name] = time.monotonic(), []
        for table in run_suite(bench, cases, failed):
            results[name].append(table)
            say(table.markdown())
        say(f"The {name} suite took {time.monotonic() - began:.0f} s.")
        if options.json:
            suites = {suite: [attrs.asdict(table) for table in tables] for suite, tables in results.items()}
            document = {"setting": setting, "quick": options.quick, "failed": failed, "suites": suites}
            options.json.write_text(json.dumps(document, indent=1) + "\n")

    judged = [figure for tables in results.values() for table in tables for figure in table.figures if figure.goal]
    missed = sum(figure.missed for figure in judged)
    outcome = f"FAILED: {', '.join(failed)}." if failed else "Every result was checked."
    print(f"Goals met: {len(judged) - missed} of {len(judged)}. {outcome}")
    return 1 if failed or (missed and options.strict) else 0


if __name__ == "__main__":
    sys.exit(main())

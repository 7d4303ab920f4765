"""The four workloads on asyncflow and on every peer that is installed, in one run."""

import functools
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Unavailable
from benchmarks.harness.probe import measure
from benchmarks.harness.report import Figure, Goal, Table, number
from benchmarks.peers.contenders import CONTENDERS, Addresses, Contender
from benchmarks.peers.workloads import WORKLOADS, steps_per_second

DURABLE_GOALS = {"fanout": 20, "many": 15, "chain": 2, "single": 3}
HIGHER_GOALS = {("asyncflow, SQLite", "many"): 20}
MEMORY_GOAL = 10
HEADLINE = "Times the best durable peer"

Rates = dict[tuple[str, str], Figure]
"""By contender's name and workload."""


def ratios(present: list[Contender], rates: Rates, durable: bool) -> Iterator[Figure]:
    alike = [each for each in present if each.durable == durable]
    rivals = [each.name for each in alike if not each.is_ours]
    for workload in WORKLOADS if rivals else ():
        rival = max(rivals, key=lambda name: rates[name, workload].value)
        least = DURABLE_GOALS[workload] if durable else MEMORY_GOAL
        for ours in (each.name for each in alike if each.is_ours):
            goal = Goal("at least", HIGHER_GOALS.get((ours, workload), least))
            ratio = rates[ours, workload].value / rates[rival, workload].value
            yield Figure(f"{workload}: {ours}", ratio, "x", goal, f"against {rival}")


def side_by_side(bench: Bench) -> Iterator[Table]:
    present: list[Contender] = []
    addresses: dict[str, Addresses] = {}
    absent = []
    for contender in CONTENDERS:
        try:
            addresses[contender.name] = contender.enter(bench)
            present.append(contender)
        except Unavailable as reason:
            absent.append(f"{contender.name} ({reason})")

    def sample(contender: Contender, workload: str) -> float:
        size = bench.size(contender.sizes[workload], 10)
        return measure(steps_per_second, contender.driver, addresses[contender.name](), workload, size)

    rates: Rates = {}
    for workload in WORKLOADS:
        turns = {each.name: functools.partial(sample, each, workload) for each in present}
        for name, samples in bench.interleave(turns).items():
            rates[name, workload] = Figure.median(f"{workload}: {name}", samples, "steps/s")
        if durable := [rates[each.name, workload].value for each in present if each.durable and not each.is_ours]:
            bench.best_peer_rates[workload] = max(durable)

    header = ["", *(f"{workload}: {meaning}" for workload, meaning in WORKLOADS.items())]
    rows = [[each.name, *(number(rates[each.name, workload].value) for workload in WORKLOADS)] for each in present]
    remark = f"Left out: {'; '.join(absent)}." if absent else ""
    yield Table("Steps a second", list(rates.values()), remark, [header, *rows])
    for title, is_durable in ((HEADLINE, True), ("With nothing stored", False)):
        if figures := list(ratios(present, rates, is_durable)):
            yield Table(title, figures)


CASES = [side_by_side]

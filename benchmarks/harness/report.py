"""Figures, their goals, and Markdown tables of them."""

import operator
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import attrs

_HOLDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def quantity(value: float, unit: str) -> str:
    return number(value) + (unit if unit in ("", "x", "%") else f" {unit}")


@attrs.frozen
class Goal:
    relation: Literal["at least", "at most", "under"]
    bound: float


@attrs.frozen
class Figure:
    name: str
    value: float
    unit: str
    goal: Goal | None = None
    note: str = ""
    samples: Sequence[float] = ()

    @classmethod
    def median(cls, name: str, samples: Iterable[float], unit: str, goal: Goal | None = None, note: str = "") -> Self:
        values = list(samples)
        spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
        return cls(name, statistics.median(values), unit, goal, "; ".join(filter(None, [spread, note])), values)

    @property
    def missed(self) -> bool:
        return self.goal is not None and not _HOLDS[self.goal.relation](self.value, self.goal.bound)

    def row(self) -> list[str]:
        goal = f"{self.goal.relation} {quantity(self.goal.bound, self.unit)}" if self.goal else ""
        verdict = "MISSED" if self.missed else "met" if self.goal else ""
        return [self.name, quantity(self.value, self.unit), goal, verdict, self.note]


@attrs.frozen
class Table:
    title: str
    figures: Sequence[Figure]
    remark: str = ""
    grid: Sequence[Sequence[str]] = ()
    """A header and rows to show in place of one row for each figure."""

    def markdown(self) -> str:
        rows = self.grid or [["", "Measured", "Goal", "Verdict", "Notes"], *(each.row() for each in self.figures)]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(3, *map(len, column))) for cell in column] for column in columns]
        ruled = [[header, "-" * len(header), *cells] for header, *cells in padded]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in zip(*ruled, strict=True))
        return "\n\n".join(filter(None, [f"### {self.title}", lines, self.remark]))

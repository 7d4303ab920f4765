"""Keeping the person who waits for a run informed."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator

from asyncflow.cli.output import note
from asyncflow.inspection.graph import Step
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.text import one_line

_PAUSE = 0.2
_WATCHED_ERRORS = 10


@contextlib.contextmanager
def _bars() -> Iterator[Callable[[list[Step]], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    name, counts = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[tally]}"))
    console = Console(stderr=True)
    with Progress(
        name, BarColumn(), counts, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bars:

        def draw(forks: list[Step]) -> None:
            for task in bars.task_ids:
                bars.remove_task(task)
            for fork in forks:
                if tally := fork.tally:
                    total = tally.total if tally.exact else None
                    bars.add_task(one_line(fork.name), total=total, completed=tally.done + tally.failed, tally=tally)

        yield draw


async def watch(inspector: Inspector, id: str, bars: bool) -> str:
    """Draw the run's forks and say why it waits. This returns only if the run is blocked, with the reason."""
    said = None
    with _bars() if bars else contextlib.nullcontext() as draw:
        while True:
            await asyncio.sleep(_PAUSE)
            if draw:
                draw(await inspector.open_forks(id))
            if (await inspector.row(id)).status not in ("waiting", "blocked"):
                continue
            report = await inspector.report(id)
            if report.status == "blocked":
                return report.reason or ""
            # The reason holds times and counts, which change too often to be worth a line each.
            waits = (
                report.awaited,
                (await inspector.faults(id, 0, _WATCHED_ERRORS)).entries,
                [step.child for box in report.graph for step in box.steps if step.child],
            )
            if report.status == "waiting" and waits != said:
                said = waits
                note(one_line(f"run {id!r} is waiting: {report.reason}"))

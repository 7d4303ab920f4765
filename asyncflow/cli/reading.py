"""The commands that change nothing: `list`, `show`, `history` and `graph`."""

import sys
import textwrap
from typing import Any, get_args

import attrs
import click

from asyncflow.cli.command import command, existing, machine_option
from asyncflow.cli.mermaid import flowchart
from asyncflow.cli.output import local, note, say, say_json, stdout_kept_clear, table
from asyncflow.cli.targets import load_one
from asyncflow.client.description import RunInfo
from asyncflow.clock import to_datetime
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.report import Report
from asyncflow.inspection.text import one_line, preview
from asyncflow.stores.protocol import Status

_OUTCOMES = {
    "failed": "failed",
    "retrying": "failed, and will be tried again",
    "handled": "failed, and the run went on",
}


@command("list")
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--machine", metavar="NAME")
@click.option("--limit", type=click.IntRange(0), help="The most to list; 0 is all. [default: 50, or all with --json]")
async def list_(
    status: Status | None, machine: str | None, limit: int | None, store: str | None, as_json: bool
) -> None:
    """List runs, newest first."""
    most = (50 if limit is None and not as_json else limit) or sys.maxsize
    runs: list[RunInfo] = []
    async with existing(store) as client:
        async for run in client.runs(machine, status):
            runs.append(run)
            if len(runs) > most:
                break
    if as_json:
        say_json([attrs.asdict(run) for run in runs[:most]])
    elif runs:
        rows = [(run.id, run.machine, run.status, local(run.updated.timestamp()), run.reason or "") for run in runs]
        table([("ID", "MACHINE", "STATUS", "UPDATED", "REASON"), *[(*row[:-1], row[-1][:100]) for row in rows[:most]]])
    if not as_json and not 0 < len(runs) <= most:
        note("there are more; raise --limit" if runs else "no runs")


def _print(report: Report) -> None:
    facts = {
        "run": report.id,
        "machine": report.machine,
        "status": report.status,
        "reason": report.reason,
        "parent": report.parent,
        "started": local(report.created),
        "updated": local(report.updated),
    }
    table([(name, fact) for name, fact in facts.items() if fact])
    rows = []
    for box in (box for box in report.graph if box.kind != "event"):
        rows.append((box.name, box.status, str(box.tally or "")))
        for step in box.steps:
            rows.append((f"  {step.kind} {step.name}", step.status, str(step.tally or step.child or "")))
    if rows:
        say("\nstates")
        table(rows + [(f"and {report.undrawn:,} more", "", "")] * bool(report.undrawn), "  ")
    sections = [("input", report.input), ("progress", report.progress), ("result", report.result)]
    for fault in report.failures:
        sections += [(f"{fault.state} {_OUTCOMES[fault.outcome]}", fault.traceback or f"{fault.type}: {fault.message}")]
    for title, text in sections:
        if text:
            say(f"\n{one_line(title)}\n{textwrap.indent(text.rstrip(), '  ')}")


@command("show")
@click.argument("id")
async def show(id: str, store: str | None, as_json: bool) -> None:
    """Show where a run stands: why it waits, its states, values and tracebacks."""
    async with existing(store) as client:
        inspector = Inspector(client)
        report = await inspector.report(id)
        if not as_json:
            return _print(report)
        data: dict[str, Any] = attrs.asdict(report)
        data |= {"created": to_datetime(report.created), "updated": to_datetime(report.updated)}
        say_json(data | await inspector.values(id))


@command("history")
@click.argument("id")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--after", type=click.IntRange(0), metavar="SEQ", help="Begin after this event.")
@click.option("--reverse", is_flag=True, help="Newest first.")
async def history(id: str, follow: bool, after: int | None, reverse: bool, store: str | None, as_json: bool) -> None:
    """Print a run's events, one to a line."""
    if follow and reverse:
        raise click.UsageError("give --follow or --reverse, not both")
    async with existing(store) as client:
        async for event in (await client.get(id)).history(reverse=reverse, after=after, follow=follow):
            if as_json:
                say_json({name: getattr(event, name) for name in ("seq", "time", "kind", "state", "value")})
            else:
                value = "" if (value := event.value) == {} and event.kind != "done" else preview(value, 160)
                line = f"{event.seq:>5}  {local(event.batch.time)}  {event.kind:<11} {event.state or '-'}  {value}"
                say(one_line(line.rstrip()))


@command("graph")
@click.argument("target")
@machine_option
async def graph(target: str, machine: str | None, store: str | None, as_json: bool) -> None:
    """Print a machine's declared states as a Mermaid flowchart."""
    with stdout_kept_clear():
        async with load_one(target, machine, "memory://", executing=False) as program:
            plan = program.plan
    chart = flowchart(plan.declared)
    say_json({"machine": plan.name, "states": dict(plan.declared.states), "mermaid": chart}) if as_json else say(chart)


COMMANDS = [list_, show, history, graph]

"""The `show` command."""

import shlex
import sys
import textwrap

import attrs
import click

from asyncflow.cli.command import command, existing
from asyncflow.cli.output import local, say, say_json, table
from asyncflow.clock import to_datetime
from asyncflow.core.names import INPUT
from asyncflow.inspection.children import Children
from asyncflow.inspection.faults import OUTCOMES, Fault, Faults
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.report import Report
from asyncflow.inspection.text import cut, one_line, preview

_ROWS = 25
_TRACEBACKS = 3


def _section(title: str, text: str | None) -> None:
    if text:
        say(f"\n{one_line(title)}\n{textwrap.indent(text.rstrip(), '  ')}")


def _rest(text: str, id: str, how: str) -> None:
    say(one_line(f"  {text}; see asyncflow {how.format(shlex.quote(id))}"))


def _print_facts(report: Report) -> None:
    facts = {
        "run": report.id,
        "machine": report.machine,
        "status": report.status,
        "reason": report.reason,
        "parent": report.parent,
        "labels": ", ".join(f"{name}={value}" for name, value in report.labels.items()),
        "priority": str(report.priority or ""),
        "awaits": ", ".join(f"{event} ({type})" if type else event for event, type in report.awaited.items()),
        "started": local(report.created),
        "updated": local(report.updated),
    }
    table([(name, fact) for name, fact in facts.items() if fact])


def _print_states(report: Report) -> None:
    rows = []
    for box in (box for box in report.graph if box.kind != "event"):
        rows.append((box.name, box.status, str(box.tally or "")))
        rows += [(f"  {box.earlier:,} earlier steps", "", "")] * bool(box.earlier)
        rows += [(f"  {step.kind} {step.name}", step.status, str(step.tally or step.child or "")) for step in box.steps]
    if rows:
        say("\nstates")
        table(rows + [(f"and {report.undrawn:,} more", "", "")] * bool(report.undrawn), "  ")
    if report.undrawn or any(box.earlier for box in report.graph):
        _rest("not all are listed", report.id, "history {}")


def _print_children(id: str, children: Children) -> None:
    if children.entries:
        say(f"\nchildren ({children.total:,})")
        rows = [
            (each.id, each.machine, each.status or "absent", cut(each.reason or "", 100)) for each in children.entries
        ]
        table(rows, "  ")
    if rest := children.total - len(children.entries):
        _rest(f"and {rest:,} more", id, "show {} --all")


def _print_faults(id: str, faults: Faults, everything: bool) -> None:
    for outcome, count in faults.counts.items():
        say(f"\nerrors: {count:,}{'' if faults.exact or outcome != 'failed' else '+'} {OUTCOMES[outcome]}")
        rows = [
            (
                fault.state + (f" in run {fault.run}" if fault.run else ""),
                preview(fault.item, sys.maxsize - 1 if everything else 200) if fault.branch else "",
                f"{fault.type}: {fault.message if everything else cut(fault.message, 200)}",
            )
            for fault in faults.entries
            if fault.outcome == outcome
        ]
        table(rows, "  ")
        if rest := count - len(rows):
            _rest(f"and {rest:,} more", id, "show {} --all")
    if faults.lacks_caught:
        _rest("earlier errors that the run got over are not listed", id, "history {}")
    # A fork's branches mostly fail in one way, so one traceback stands for all that pass through the same lines.
    ways: dict[tuple[str, str], Fault] = {}
    for fault in faults.entries:
        if fault.traceback:
            ways.setdefault((fault.type, fault.traceback.rpartition(fault.type)[0]), fault)
    for fault in list(ways.values())[: None if everything else _TRACEBACKS]:
        _section(f"traceback of {fault.state}", fault.traceback)
    if len(ways) > _TRACEBACKS and not everything:
        _rest(f"and {len(ways) - _TRACEBACKS:,} other tracebacks", id, "show {} --all")


@command("show")
@click.argument("id")
@click.option("--all", "everything", is_flag=True, help="List every error and child run, as --json does.")
async def show(id: str, everything: bool, store: str | None, as_json: bool) -> None:
    """Show where a run stands: why it waits, its states, children, values and errors."""
    most = sys.maxsize if everything or as_json else _ROWS
    async with existing(store) as client:
        inspector = Inspector(client)
        report = await inspector.report(id)
        faults, children = await inspector.faults(id, 0, most), await inspector.children(id, 0, most)
        if as_json:
            in_full = {
                "created": to_datetime(report.created),
                "updated": to_datetime(report.updated),
                "input": await inspector.event(id, INPUT),
                "progress": await inspector.progress(id),
                "published": await inspector.published(id),
                "result": await inspector.result(id),
                "failures": [attrs.asdict(fault) for fault in faults.entries],
                "children": [attrs.asdict(child) for child in children.entries],
            }
            return say_json(attrs.asdict(report) | in_full)
    _print_facts(report)
    _print_states(report)
    _print_children(id, children)
    published = [(f"published {name}", text) for name, text in report.published.items()]
    for title, text in ("input", report.input), ("progress", report.progress), *published, ("result", report.result):
        _section(title, text)
        if text and text.endswith("…"):
            _rest("it is cut short", id, "show {} --json")
    if report.more_published:
        _rest(f"and {report.more_published:,} more published values", id, "show {} --json")
    _print_faults(id, faults, everything)

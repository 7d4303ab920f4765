"""The commands that change runs and return: `start`, `cancel`, `retry`, `rewind` and `delete`."""

import contextlib
from typing import Any, BinaryIO

import click

from asyncflow.cli.bulk import act_on_all, check_choice, yes_option
from asyncflow.cli.command import command, existing, json_given, json_options, machine_option
from asyncflow.cli.filters import filter_options, start_options
from asyncflow.cli.output import say, say_json, stdout_kept_clear
from asyncflow.cli.targets import load_one
from asyncflow.client.client import DEFAULT_STORE, Client
from asyncflow.client.run import Run
from asyncflow.core.names import INPUT
from asyncflow.errors import RunFinished
from asyncflow.inspection.inspector import Inspector
from asyncflow.inspection.text import one_line, parse_json
from asyncflow.stores.protocol import FINAL

_delay = click.option("--delay", type=click.FloatRange(0), metavar="SECONDS", help="Take effect only after this long.")


def _confirm(id: str, action: str, sentence: str, as_json: bool) -> None:
    say_json({"id": id, "action": action}) if as_json else say(one_line(sentence))


@command("start")
@click.argument("target")
@json_options("input", "The run's input")
@click.option("--id", help="The run's id. Starting it twice with the same input makes one run.")
@_delay
@start_options
@machine_option
@click.option("--by-name", is_flag=True, help="TARGET is a machine's name. Nothing is imported or checked.")
async def start(
    target: str,
    text: str | None,
    file: BinaryIO | None,
    id: str | None,
    delay: float | None,
    labels: dict[str, str],
    priority: int,
    machine: str | None,
    by_name: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Store a run for a worker to execute, and print its id."""
    input = json_given("input", text, file)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(stdout_kept_clear())
        if by_name:
            client, name = Client(store or DEFAULT_STORE), target
        else:
            program = await stack.enter_async_context(load_one(target, machine, store, executing=False))
            client, name = program.runtime.client(), program.plan.name
        stack.push_async_callback(client.aclose)
        run: Run[Any] = await client.start(name, input, id, delay, labels=labels, priority=priority)
    _confirm(run.id, "start", run.id, as_json)


@command("cancel")
@click.argument("id", required=False)
@filter_options
@yes_option
@click.option("--force", is_flag=True, help="Do not let its states clean up.")
async def cancel(
    id: str | None, filters: dict[str, Any], yes: bool, force: bool, store: str | None, as_json: bool
) -> int:
    """Ask a run and its descendants to stop, or all the runs that match."""
    check_choice(id, filters)
    if id is None:
        return await act_on_all("cancel", filters, yes, store, as_json, force=force)
    async with existing(store) as client:
        if (status := (await Inspector(client).row(id)).status) in FINAL and status != "cancelled":
            raise RunFinished(f"run {id!r} cannot be cancelled: it is {status}")
        await (await client.get(id)).cancel(force=force)
    _confirm(id, "cancel", f"asked run {id!r} to stop", as_json)
    return 0


@command("retry")
@click.argument("id", required=False)
@filter_options
@yes_option
@click.option("--event", "events", type=(str, str), multiple=True, metavar="NAME JSON", help="Correct a value first.")
@json_options("input", "A corrected input")
@click.option("--force", is_flag=True, help="Even after clean-up calls; reject a signal that no worker can read.")
@click.option("--rematch", is_flag=True, help="Match recorded calls by task and arguments, in any order.")
async def retry(
    id: str | None,
    filters: dict[str, Any],
    yes: bool,
    events: tuple[tuple[str, str], ...],
    force: bool,
    rematch: bool,
    text: str | None,
    file: BinaryIO | None,
    store: str | None,
    as_json: bool,
) -> int:
    """Have only what failed executed again, in a run or in all the runs that match."""
    check_choice(id, filters)
    if id is None:
        if events or text is not None or file is not None:
            raise click.UsageError("a value is corrected in one run at a time; give its id")
        return await act_on_all("retry", filters, yes, store, as_json, force=force, rematch=rematch)
    corrected = {name: parse_json(value, f"the value of {name!r}") for name, value in events}
    if text is not None or file is not None:
        corrected[INPUT] = json_given("input", text, file)
    async with existing(store) as client:
        await (await client.get(id)).retry(corrected, force=force, rematch=rematch)
    _confirm(id, "retry", f"run {id!r} is queued to retry what failed", as_json)
    return 0


@command("rewind")
@click.argument("id")
@click.argument("state")
@click.option("--from-start", is_flag=True, help="Take a loop back to its first round, not its latest.")
async def rewind(id: str, state: str, from_start: bool, store: str | None, as_json: bool) -> None:
    """Have a state, and everything downstream of it, executed again."""
    async with existing(store) as client:
        await (await client.get(id)).rewind(state, from_start=from_start)
    _confirm(id, "rewind", f"run {id!r} is queued to go on from {state!r}", as_json)


@command("delete")
@click.argument("id", required=False)
@filter_options
@yes_option
async def delete(id: str | None, filters: dict[str, Any], yes: bool, store: str | None, as_json: bool) -> int:
    """Delete all that is stored of a run that has ended and of its descendants, or of all the runs that match."""
    check_choice(id, filters)
    if id is None:
        return await act_on_all("delete", filters, yes, store, as_json)
    async with existing(store) as client:
        await (await client.get(id)).delete()
    _confirm(id, "delete", f"deleted run {id!r}", as_json)
    return 0


COMMANDS = [start, cancel, retry, rewind, delete]

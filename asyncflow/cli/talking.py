"""The commands that talk to a run: `signal`, `ask` and `read`."""

from collections.abc import Callable
from typing import Any, BinaryIO

import click

from asyncflow.cli.command import Body, command, existing, json_given, json_options
from asyncflow.cli.output import FAILURE, complain, say, say_json
from asyncflow.client.client import DEFAULT_STORE, Client
from asyncflow.inspection.text import one_line

_SECONDS = click.FloatRange(0)


def _message(what: str) -> Callable[[Body], Body]:
    """The arguments that `signal` and `ask` share."""
    decorators = [
        click.argument("id"),
        click.argument("name", metavar=what.upper()),
        click.argument("value", required=False),
        json_options("value", f"The {what}'s value, in place of VALUE"),
        click.option("--key", help="It is delivered once, however often it is sent with this key."),
        click.option("--machine", metavar="NAME", help="Start a run of this machine if none of that id is unfinished."),
        click.option("--input", metavar="JSON", help="That run's input."),
    ]

    def decorate(body: Body) -> Body:
        for decorator in reversed(decorators):
            body = decorator(body)
        return body

    return decorate


def _value(value: str | None, text: str | None, file: BinaryIO | None) -> Any:
    if value is not None and text is not None:
        raise click.UsageError("give VALUE or --value, not both")
    return json_given("value", text if value is None else value, file)


def _input(machine: str | None, input: str | None) -> Any:
    if machine is None and input is not None:
        raise click.UsageError("--input is for a run that this may start, so it needs --machine")
    return json_given("input", input, None)


def _client(store: str | None, machine: str | None) -> Client:
    return existing(store) if machine is None else Client(store or DEFAULT_STORE)


@command("signal")
@_message("event")
@click.option("--delay", type=_SECONDS, metavar="SECONDS", help="Take effect only after this long.")
async def signal(
    id: str,
    name: str,
    value: str | None,
    text: str | None,
    file: BinaryIO | None,
    key: str | None,
    machine: str | None,
    input: str | None,
    delay: float | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Raise an event in a run. VALUE is JSON, and null by default."""
    given, first = _value(value, text, file), _input(machine, input)
    if machine is not None and delay is not None:
        raise click.UsageError("a message to a mailbox cannot be delayed; drop --delay or --machine")
    async with _client(store, machine) as client:
        if machine is None:
            await (await client.get(id)).signal(name, given, key, delay)
        else:
            await client.signal(machine, id, name, given, first, key)
    say_json({"id": id, "action": "signal"}) if as_json else say(one_line(f"sent {name!r} to run {id!r}"))


@command("ask")
@_message("request")
@click.option("--timeout", type=_SECONDS, metavar="SECONDS", help="Stop waiting after this long. The request stands.")
async def ask(
    id: str,
    name: str,
    value: str | None,
    text: str | None,
    file: BinaryIO | None,
    key: str | None,
    machine: str | None,
    input: str | None,
    timeout: float | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Send a run a request, and print its reply as JSON. VALUE is JSON, and null by default."""
    given, first = _value(value, text, file), _input(machine, input)
    async with _client(store, machine) as client:
        if machine is None:
            reply = await (await client.get(id)).ask(name, given, key, timeout)
        else:
            reply = await client.ask(machine, id, name, given, first, key, timeout)
    say_json(reply)


@command("read")
@click.argument("id")
@click.argument("event")
@click.option("--wait", type=_SECONDS, metavar="SECONDS", help="Wait this long for a first value.")
async def read(id: str, event: str, wait: float | None, store: str | None, as_json: bool) -> int | None:
    """Print the value that a run last published as EVENT, as JSON."""
    async with existing(store) as client:
        try:
            say_json(await (await client.get(id)).read(event, wait))
        except LookupError as error:
            return complain(str(error), FAILURE)
    return None


COMMANDS = [signal, ask, read]

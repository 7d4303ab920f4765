"""The options that choose runs, and those that describe a new one."""

import functools
from datetime import datetime
from typing import Any, get_args

import click

from asyncflow.cli.command import Body
from asyncflow.client.labels import parse_labels
from asyncflow.stores.priorities import HIGHEST, LOWEST
from asyncflow.stores.protocol import Status


def _labels(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    try:
        return parse_labels(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _time(context: click.Context, option: click.Parameter, given: str | None) -> datetime | None:
    """One with no zone is local, as the times that the commands print are."""
    try:
        return None if given is None else datetime.fromisoformat(given).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{given!r} is not an ISO 8601 time, such as 2027-01-31T09:30:00Z") from None


def _filled(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
    """A shell variable that was never set must not widen what is deleted."""
    if given == "":
        raise click.BadParameter("it is empty")
    return given


def _label_option(help: str) -> Any:
    return click.option("--label", "labels", metavar="NAME=VALUE", multiple=True, callback=_labels, help=help)


_FILTERS = {
    "machine": click.option("--machine", metavar="NAME", callback=_filled),
    "status": click.option("--status", type=click.Choice(get_args(Status))),
    "labels": _label_option("Only runs with this label. Repeatable."),
    "since": click.option("--since", metavar="TIME", callback=_time, help="Last updated then or later, in ISO 8601."),
    "until": click.option("--until", metavar="TIME", callback=_time, help="Last updated then or earlier."),
    "error": click.option("--error", metavar="TEXT", callback=_filled, help="The reason contains this."),
    "parent": click.option("--parent", metavar="ID", callback=_filled, help="Only the children of this run."),
}


def filter_options(body: Body) -> Body:
    """Those that were given arrive as `filters`, under the names that `Client.runs` takes."""

    @functools.wraps(body)
    async def gathered(**options: Any) -> int | None:
        filters = {name: value for name in _FILTERS if (value := options.pop(name))}
        return await body(filters=filters, **options)

    decorated: Body = gathered
    for option in reversed(_FILTERS.values()):
        decorated = option(decorated)
    return decorated


def start_options(body: Body) -> Body:
    """They arrive as `labels` and `priority`."""
    priority = click.option(
        "--priority", type=click.IntRange(LOWEST, HIGHEST), metavar="N", default=0, help="Higher goes first."
    )
    labelled: Body = _label_option("A label by which to find the run. Repeatable.")(priority(body))
    return labelled

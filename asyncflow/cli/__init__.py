"""The `asyncflow` command."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from asyncflow.cli import hosting, overseeing, reading, steering, talking
from asyncflow.cli.output import BAD_INPUT, FAILURE, complain
from asyncflow.errors import AsyncflowError, DefinitionError, EncodingError


@click.group(
    commands=[*hosting.COMMANDS, *reading.COMMANDS, *overseeing.COMMANDS, *steering.COMMANDS, *talking.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    invoke_without_command=True,
)
@click.version_option(package_name="asyncflow", message="asyncflow %(version)s")
@click.pass_context
def asyncflow(context: click.Context) -> None:
    """Run, inspect and steer durable workflows.

    A TARGET is MODULE or MODULE:NAME, found from the current folder. NAME is a machine, a Runtime, or a
    function that returns one.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        code = asyncflow.main(arguments, "asyncflow", standalone_mode=False)
    except click.ClickException as error:
        code = complain(error.format_message(), error.exit_code)
    except click.Abort:
        code = 130
    except (DefinitionError, EncodingError, ValueError) as error:
        code = complain(str(error), BAD_INPUT)
    except (AsyncflowError, OSError) as error:
        code = complain(str(error), FAILURE)
    sys.exit(code or 0)

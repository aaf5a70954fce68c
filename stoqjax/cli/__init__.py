"""The `stoqjax` command. Each subcommand has its own module."""

import sys

import click

from stoqjax.cli.convert import convert
from stoqjax.cli.ground_state import ground_state
from stoqjax.cli.logz import logz
from stoqjax.cli.sample import sample
from stoqjax.errors import StoqjaxError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stoqjax")
def commands() -> None:
    """Stoquastic ground states as classical Boltzmann machines."""


commands.add_command(convert)
commands.add_command(ground_state)
commands.add_command(logz)
commands.add_command(sample)


def main(arguments: list[str] | None = None) -> int:
    """Run a command. Any expected failure becomes one line on standard error."""
    try:
        return commands.main(arguments, prog_name="stoqjax", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except (StoqjaxError, OSError) as error:
        message, status = str(error), 1
    except click.Abort:
        message, status = "interrupted", 130
    print("stoqjax:", " ".join(message.split()), file=sys.stderr)
    return status

"""The `reshard` command. A subcommand is loaded only when it is used."""

from __future__ import annotations

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from placements import PlacementError, __version__
from planner.errors import PlanError
from planner.files import recording_inputs
from planner.units import printable

FAILED_CHECK, BAD_INPUT, INTERRUPTED, CLOSED_PIPE = 1, 2, 130, 141
USER_ERRORS = (click.ClickException, PlacementError, PlanError, OSError, MemoryError)

# How `reshard --help` groups the commands. One that is in no group is listed last.
JOBS = {
    "Plan a reshard": ("plan", "show", "table", "einsum", "explain"),
    "Move a whole model": ("model", "pipeline"),
    "Convert a checkpoint": ("convert", "inspect", "verify"),
    "Run on real or emulated ranks": ("run", "launch"),
    "Describe a cluster": ("topology", "calibrate"),
}


def command_names() -> list[str]:
    """Return the subcommands, without importing them."""
    files = os.listdir(os.path.join(os.path.dirname(__file__), "commands"))
    return sorted(name[:-3] for name in files if name.endswith(".py") and name[0].isalpha())


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return command_names()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in command_names():
            ctx.fail(f"no command {cmd_name!r}; the commands are {', '.join(command_names())}")
        command: click.Command = importlib.import_module(f"{__name__}.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        left = command_names()
        width = max(map(len, left))
        for job, names in {**JOBS, "Other commands": tuple(left)}.items():
            rows = []
            for name in names:
                if name in left and (command := self.get_command(ctx, name)):
                    left.remove(name)
                    rows.append((name.ljust(width), command.get_short_help_str(200)))
            if rows:
                with formatter.section(job):
                    formatter.write_dl(rows)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def reshard() -> None:
    """Find the cheapest way to move a tensor from one placement to another.

    \b
    Example:
      reshard plan --mesh x=4,y=2 --shape 4096,4096 --src 'S(0),S(1)' --dst 'S(1),S(0)'
    """


def reason_for(error: Exception, shrink: str = "mesh or shape") -> str:
    """Return one of USER_ERRORS in one line. `shrink` is what to make smaller if memory ran out."""
    if isinstance(error, click.ClickException):
        return " ".join(error.format_message().split())
    if isinstance(error, MemoryError):
        return f"out of memory; try a smaller {shrink}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with recording_inputs(), reshard.make_context("reshard", words) as context:
            reshard.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as leaving:
        return leaving.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return BAD_INPUT
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again as it exits, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    except USER_ERRORS as error:
        click.echo(f"error: {printable(reason_for(error))}", err=True)
        return BAD_INPUT
    return 0


def main() -> NoReturn:
    """Run the command line and exit."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that its encoding lacks
    sys.exit(run())

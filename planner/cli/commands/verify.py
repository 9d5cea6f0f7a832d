"""`reshard verify`: check a checkpoint without writing anything."""

from typing import Any

import click

from planner.checkpoint.conversion import verify
from planner.cli.checkpoints import checking, input_options, print_notes, summary_text, trim_option


@click.command("verify")
@click.argument("path", metavar="DIR")
@input_options
@trim_option
def command(path: str, **choices: Any) -> None:
    """Check a checkpoint's files, coverage, replicas and checksums, and its config.json.

    DIR is anything that `reshard convert` reads. Exits 1 if a check fails.

    \b
    Example:
      reshard verify tp4
    """
    with checking(choices["max_memory"]) as progress:
        summary = verify(path, progress=progress, **choices)
    note = "checksums match" if summary.checksums else "it has no checksums to compare"
    click.echo(f"ok: {summary_text(summary)}; {note}")
    print_notes(*summary.notes)

"""`reshard verify`: check a checkpoint without writing anything."""

from typing import Any

import click

from planner.checkpoint.conversion import verify
from planner.cli.checkpoints import checking, input_options, note_unchecked, summary_text


@click.command("verify")
@click.argument("path", metavar="DIR")
@input_options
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
    note_unchecked(summary.unchecked)

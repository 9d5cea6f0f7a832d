"""`reshard convert`: reshard a checkpoint on disk."""

from typing import Any

import click

from planner.checkpoint.conversion import convert
from planner.cli.checkpoints import checking, input_options, note_unchecked, summary_text
from planner.units import printable


@click.command("convert")
@click.argument("path", metavar="IN")
@click.argument("out", metavar="OUT")
@click.option(
    "--to",
    metavar="RULES",
    help="Write a file for each rank, by a rules file or shipped rules such as llama-tp:tp=4.",
)
@click.option("--merge", is_flag=True, help="Write whole tensors to OUT/model.safetensors.")
@input_options
@click.option("--force", is_flag=True, help="Replace the checkpoint in OUT, keeping other files.")
def command(path: str, out: str, **choices: Any) -> None:
    """Reshard the checkpoint IN into the folder OUT, with no framework.

    IN is a safetensors file, a Hugging Face folder, an earlier OUT, or with --from another
    tool's per-rank files. OUT appears only once it is whole. Exits 1 if IN fails a check.

    \b
    Example:
      reshard convert model.safetensors tp4 --to rules.toml
      reshard convert tp4 merged --merge
    """
    with checking(choices["max_memory"]) as progress:
        summary = convert(path, out, progress=progress, **choices)
    note_unchecked(summary.unchecked)
    click.echo(f"wrote {summary_text(summary)} to {printable(out)}")

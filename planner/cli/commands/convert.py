"""`reshard convert`: reshard a checkpoint on disk."""

from typing import Any

import click

from planner.checkpoint.conversion import convert
from planner.cli.checkpoints import checking, input_options, print_notes, summary_text, trim_option
from planner.cli.under_mpiexec import SharedCommand, launched_ranks
from planner.units import printable

_NOT_FOR_VLLM = (
    "vLLM does not load this folder; convert with --hf for that. These files have what each of its "
    "ranks holds, for planner.checkpoint.load_sharded or a loader of your own"
)


@click.command("convert", cls=SharedCommand)
@click.argument("path", metavar="IN")
@click.argument("out", metavar="OUT")
@click.option(
    "--to",
    metavar="RULES",
    help="Write a file for each rank, by a rules file or shipped rules such as auto:tp=4.",
)
@click.option("--merge", is_flag=True, help="Write whole tensors to OUT/model.safetensors.")
@click.option("--hf", is_flag=True, help="Write a folder that transformers loads.")
@click.option(
    "--as",
    "format",
    metavar="FORMAT",
    help="Write what a trainer resumes from: dcp, megatron, deepspeed:dp=N or verl:dp=N.",
)
@click.option(
    "--optimizer/--no-optimizer",
    default=None,
    help="Keep the optimizer's state or fail, or leave it out.",
)
@click.option(
    "--max-shard-size", metavar="SIZE", help="With --hf, the most in a file [default: 5GB]."
)
@click.option(
    "--assets", metavar="DIR", help="With --hf, a folder with the tokenizer and the like."
)
@click.option(
    "--unchecked", is_flag=True, help="With --hf, write a model that nothing here can describe."
)
@click.option("--dtype", metavar="DTYPE", help="Cast floats to this, as in bf16.")
@click.option(
    "--also-cast",
    metavar="PATTERN",
    multiple=True,
    help="With --dtype, cast these too: optimizer state, or what the family keeps in float32.",
)
@click.option("--only", metavar="PATTERN", multiple=True, help="Keep only tensors that match.")
@click.option("--drop", metavar="PATTERN", multiple=True, help="Leave out tensors that match.")
@click.option("--strip-prefix", metavar="TEXT", help="Take this off the names that start with it.")
@input_options
@trim_option
@click.option("--force", is_flag=True, help="Replace the checkpoint in OUT, keeping other files.")
def command(path: str, out: str, **choices: Any) -> None:
    """Reshard the checkpoint IN into the folder OUT, with no framework.

    IN is safetensors, an earlier OUT, or a checkpoint of torch, DeepSpeed or Paddle. Per-rank
    files that record no layout need --from. OUT appears only once it is whole. Exits 1 if IN
    fails a check. IN and OUT may be URLs, such as s3://runs/step-9. Under mpiexec, the ranks
    share the work.

    \b
    Example:
      reshard convert model.safetensors tp4 --to rules.toml
      reshard convert tp4 merged --merge
      reshard convert step-1000 model --hf --dtype bf16
      reshard convert run-on-4 run-on-3 --as deepspeed:dp=3
    """
    with checking(choices["max_memory"]) as progress:
        summary = convert(path, out, progress=progress, comm=launched_ranks(), **choices)
    print_notes(*summary.notes)
    click.echo(f"wrote {summary_text(summary)} to {printable(out)}")
    if (choices["to"] or "").partition(":")[0] == "vllm":
        print_notes(_NOT_FOR_VLLM)

"""What the commands that read checkpoints share: options, a progress bar and exit status."""

from __future__ import annotations

import contextlib
import resource
import sys
from collections.abc import Iterator

import click

from planner.checkpoint.conversion import Summary
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.output.streaming import Progress
from planner.cli import FAILED_CHECK, options
from planner.units import bytes_text, counted, parse_bytes, printable

partial_option = click.option(
    "--allow-partial", is_flag=True, help="Accept files that hold only a part of their model."
)
source_options = options.together(
    click.option(
        "--from",
        "source",
        metavar="RULES",
        help="The rules that the files follow, where they do not record their layout.",
    ),
    click.option(
        "--from-files",
        "source_files",
        metavar="PATTERN",
        help="Their names, as in 'w{rank}.safetensors' or 'mp_{tp}_{pp}/*.safetensors'.",
    ),
    click.option(
        "--config", metavar="FILE", help="The model's config, if it is not beside the files."
    ),
    click.option(
        "--max-memory",
        default="1GiB",
        show_default=True,
        metavar="SIZE",
        callback=options.reading(parse_bytes),
        help="Keep peak memory under this, however large the tensors are.",
    ),
)
input_options = options.together(source_options, partial_option)
trim_option = click.option(
    "--trim-vocab",
    is_flag=True,
    help="Cut off embedding rows past the vocabulary, even if trained.",
)


def _peak_memory() -> int:
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        for line in status:  # getrusage on Linux would count the parent's memory before exec
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


@contextlib.contextmanager
def checking(max_memory: int) -> Iterator[Progress | None]:
    """Give a progress bar if there is a terminal, and end a failed check with its own status."""
    at_start = _peak_memory()
    try:
        with _progress_bar() if sys.stderr.isatty() else contextlib.nullcontext() as progress:
            yield progress
    except CheckpointError as error:
        click.echo(f"error: {printable(str(error))}", err=True)
        raise click.exceptions.Exit(FAILED_CHECK) from None
    if (peak := _peak_memory()) > max_memory:
        print_notes(
            f"peak memory was {bytes_text(peak)}, over --max-memory; Python had taken "
            f"{bytes_text(at_start)} before anything was read",
            err=True,
        )


@contextlib.contextmanager
def _progress_bar() -> Iterator[Progress]:
    from tqdm import tqdm

    with tqdm(unit="B", unit_scale=True, unit_divisor=1024, leave=False) as bar:

        def show(done: int, total: int) -> None:
            if bar.total != total:
                bar.reset(total)
            bar.update(done - bar.n)

        yield show


def print_notes(*notes: str, err: bool = False) -> None:
    """Print a line for each note that is not empty."""
    for note in filter(None, notes):
        click.echo(f"note: {printable(note)}", err=err)


def summary_text(summary: Summary) -> str:
    """Return a checkpoint's size in words."""
    tensors, files = summary.tensors, summary.files
    return (
        f"{counted(tensors, 'tensor')} ({bytes_text(summary.nbytes)}) in {counted(files, 'file')}"
    )

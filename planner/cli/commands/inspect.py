"""`reshard inspect`: say what a checkpoint is and what it lacks, without reading its tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sized
from typing import Any

import click

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import faults
from planner.checkpoint.chunks.laid_out import LaidOut, type_text
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.chunks.table import Chunks
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.tensorfile import data_size
from planner.checkpoint.inputs.given import Input
from planner.checkpoint.inputs.selection import names_text
from planner.checkpoint.storage.files import one_view
from planner.cli import FAILED_CHECK
from planner.cli.checkpoints import checking, input_options, print_notes
from planner.units import bytes_text, counted, printable

_MOST_ROWS, _MOST_FAULTS = 100, 10


@click.command("inspect")
@click.argument("path", metavar="IN")
@click.option("--all", "everything", is_flag=True, help="List every tensor, value and fault.")
@input_options
@one_view()
def command(path: str, everything: bool, **choices: Any) -> None:
    """Show a checkpoint's format, parallelism and tensors, and what is missing from it.

    IN is anything that `reshard convert` reads. No tensor's data is read, so only `reshard verify`
    finds copies that differ. Exits 1 if something is missing.

    \b
    Example:
      reshard inspect step-1000
    """
    with checking(choices["max_memory"]):
        given = Input(path, choices["source"], choices["source_files"], choices["config"])
        contents = given.contents(choices["max_memory"])
        found, doubt = _faults(given, contents, choices["allow_partial"])
    shown = found if everything else found[:_MOST_FAULTS]
    lines = [*_summary(contents, everything), "", *_table(contents, everything), ""]
    lines += [f"missing: {fault}" for fault in shown] or ["nothing is missing"]
    lines += _more(found, shown)
    click.echo("\n".join(map(printable, lines)))
    print_notes(doubt, *contents.notes)
    if found:
        raise click.exceptions.Exit(FAILED_CHECK)


def _faults(given: Input, contents: Contents, allow_partial: bool) -> tuple[list[str], str]:
    """Return what is missing or damaged, and what could not be compared with the model."""
    found = faults(contents)
    for attach in contents.unread.values():
        try:
            attach(None)
        except CheckpointError as error:
            found.append(str(error))
    if found:
        return found, ""
    try:
        return [], given.check(Source(contents), None, allow_partial=allow_partial).doubt
    except CheckpointError as error:
        return [str(error)], ""


def _summary(contents: Contents, everything: bool) -> list[str]:
    size = sum(data_size(it.code, it.shape) for it in contents.tensors.values())
    named = ", ".join if everything else names_text
    rows = {
        "format": contents.format,
        "parallelism": contents.parallelism,
        "files": str(len(contents.inputs.paths)),
        "tensors": f"{len(contents.tensors)} ({bytes_text(size)})",
        "tied": ", ".join(f"{name} is {target}" for name, target in contents.aliases.items()),
        "values": named(contents.values),
        "not kept": named(contents.unkept),
        "dropped": named(contents.ignored),
    }
    return [f"{label:<13}{text}" for label, text in rows.items() if text]


def _stored_as(chunks: Chunks) -> str:
    if isinstance(chunks, LaidOut):
        return f"{chunks.layout} on {chunks.layout.mesh}"
    return counted(len(chunks), "chunk")


def _table(contents: Contents, everything: bool) -> list[str]:
    """Return a row for each tensor. In a long table, names that differ in numbers share one."""
    folded = not everything and len(contents.tensors) > _MOST_ROWS
    counts = Counter(
        (
            re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", name) if folded else name,
            type_text(chunks.code, chunks.shape),
            _stored_as(chunks),
        )
        for name, chunks in contents.tensors.items()
    )
    rows = [(f"{name} (x{n})" if n > 1 else name, *rest) for (name, *rest), n in counts.items()]
    shown = rows if everything else rows[:_MOST_ROWS]
    widths = [min(max((len(row[n]) for row in shown), default=0), 80) for n in (0, 1)]
    lines = [f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {stored}" for name, kind, stored in shown]
    return lines + _more(rows, shown)


def _more(everything: Sized, shown: Sized) -> list[str]:
    """Return the line that ends a list which was cut short, or no line."""
    left_out = len(everything) - len(shown)
    return [f"and {left_out} more, which --all lists"] if left_out else []

"""Fill an array straight from other ranks' shards, whose columns interleave in short runs.

As in gathers.py, strided copies would go over the shards once for each kind of run. So the result
is written a band of rows at a time. The shards' whole rows are first laid side by side in a table,
which stays in cache, and one Gather then takes the wanted columns from it:

    the table                 its columns 0, 3, 2 are the band
    a0 a1 a2   b0 b1 b2       a0 b0 a2
    c0 c1 c2   d0 d1 d2       c0 d0 c2
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from placements.regions import Region, Runs, flat_range, intersect, region_size
from planner.program.gathers import (
    MOST_RUN_UNITS,
    Move,
    grouped_by_rows,
    have_gaps_in_rows,
    have_short_runs,
)
from planner.program.instructions import View
from planner.program.matrices import Columns, Matrix, Picks, places
from planner.program.views import Holder
from planner.program.writer import Writer

TABLE_BYTES = 2**20  # a smaller one suits the cache better, and takes more calls to fill
MOST_TABLE_COLUMNS = 8  # for each column that is wanted
LEAST_BAND_BYTES = 2**13  # with less room than this, a band is not worth its calls


def interleave(writer: Writer, moves: Sequence[Move], room: int) -> list[Move]:
    """Write those moves for which a table pays, and return the rest. They all fill one array.

    The table may take `room` elements of staging.
    """
    if not have_gaps_in_rows(moves):
        return list(moves)
    if _through_a_table(writer, moves, moves[0].out.region[:-1], room):
        return []
    left = []
    for rows, group in grouped_by_rows(moves).items():
        if not _through_a_table(writer, group, rows, room):
            left += group
    return left


def _through_a_table(writer: Writer, moves: Sequence[Move], rows: Region, room: int) -> bool:
    """Write moves that fill these whole rows, and tell whether that was possible and pays."""
    out, itemsize = moves[0].out, writer.dtype.itemsize
    width = region_size(out.region[-1:])
    # For each set of columns that is wanted, all the columns of the shards that have them.
    held = {piece[-1]: source.region[-1] for piece, _, source in moves}
    *starts, table_width = itertools.accumulate(map(_length, held.values()), initial=0)
    moved = sum([region_size(move.piece) for move in moves])
    if moved != region_size(rows) * width or sum(map(_length, held)) != width:
        return False  # the pieces do not fill whole rows
    if any(held[piece[-1]] != source.region[-1] for piece, _, source in moves):
        return False  # pieces with the same columns lie in shards with different ones
    if any(holder.strides[-1] != itemsize for _, *holders in moves for holder in holders):
        return False  # a row is not contiguous
    if table_width > MOST_TABLE_COLUMNS * width or not have_short_runs(moves, itemsize):
        return False  # strided copies are as fast
    order = np.empty(width, np.int64)
    for (wanted, whole), start in zip(held.items(), starts):
        order[places(wanted, out.region[-1])] = start + places(wanted, whole)
    columns = Columns.of(order, table_width)
    is_in_place = out.flat((*rows, out.region[-1])) is not None
    row_size = table_width if is_in_place else table_width + width
    height = min(TABLE_BYTES // itemsize, room) // row_size
    if height * row_size * itemsize < LEAST_BAND_BYTES:
        return False
    if len(columns.listed) > MOST_RUN_UNITS * sum(map(len, held)):
        return False

    mark, count = writer.staged, region_size(rows)
    table, start_of = writer.stage(height * table_width), dict(zip(held, starts))
    matrix = Matrix.within(table, height, table_width)
    spare = None if is_in_place else writer.stage(height * width)
    for first in range(0, count, height):
        for band in flat_range(rows, first, min(count, first + height)):
            for piece, _, source in moves:
                slot = table.part(start_of[piece[-1]], table.size)
                _copy_to_table(writer, band, piece, source, slot, table_width)
            _take_from_table(writer, band, out, matrix, columns, spare)
    writer.staged = mark
    return True


def _length(runs: Runs) -> int:
    return region_size((runs,))


def _copy_to_table(
    writer: Writer, band: Region, piece: Region, source: Holder, slot: View, table_width: int
) -> None:
    """Copy the whole rows that a source has of a band into the table, from `slot` on."""
    whole: Runs = ((0, _length(source.region[-1])),)  # as one run, so that a row is one copy
    strides = Holder.packed(slot.buffer, (*band, ((0, table_width),))).strides
    writer.copy(
        (*intersect(band, piece[:-1]), whole),
        Holder(slot.buffer, (*band, whole), slot.offset, strides),
        source._replace(region=(*source.region[:-1], whole)),
    )


def _take_from_table(
    writer: Writer, band: Region, out: Holder, table: Matrix, columns: Columns, spare: View | None
) -> None:
    """Fill a band from the table. If its rows have gaps between them, they pass through `spare`."""
    whole: Runs = ((0, columns.width),)
    region, out = (*band, whole), out._replace(region=(*out.region[:-1], whole))
    flat, height = spare or out.flat(region), region_size(band)
    assert flat is not None
    picks, rows = Picks(), range(height)
    picks.take(Matrix.within(flat, height, columns.width), rows, table, rows, columns)
    writer.add(picks.finished())
    if spare is not None:
        writer.copy(region, out, Holder.packed(spare.buffer, region, spare.offset))

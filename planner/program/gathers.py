"""Pack and unpack pieces that interleave in short runs by Gathers, in place of strided copies.

Where blocks of 3 meet blocks of 7, each row of a shard is shared between several pieces, in runs of
one to three elements. Strided copies go over the whole shard once for each kind of run, and use a
little of every cache line each time. A Gather goes over it once, a band of whole rows at a time.

To pack, each piece takes its columns from the band. To unpack, the pieces' rows are first laid side
by side in a table, whose columns are then put in order. Here are four pieces, a to d:

    the table        its columns 0, 2, 1 are the shard
    a0 a1 b0         a0 b0 a1
    c0 c1 d0         c0 d0 c1
    a2 a3 b1         a2 b1 a3
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placements.mesh import Ints
from placements.regions import Region, Runs, region_size
from placements.split import merged
from planner.program.instructions import Gather, View
from planner.program.matrices import Columns, Matrix, Picks, as_index, places, rows_of, stretch_ends
from planner.program.views import Holder, is_regular

BAND_BYTES = 2**19  # small enough to stay in the L2 cache
LONG_STRETCH_BYTES = 2**15  # neighbouring rows of this size are worth a band of their own
FEW_PIECES = 8  # so many can share a band, and each one's part is still worth a call of numpy

# Outside these limits, strided copies are as fast or faster.
LEAST_RUNS = 8  # in one row, over all the pieces
MOST_RUN_BYTES = 1024  # in the mean run
MOST_RUN_UNITS = 32  # the same, in the units of `Columns`, which are copied one by one
MOST_READ = 4  # bytes of a row that are read, for each one that is packed

# A Gather may keep this share of the data that it moves in indices, or else a few pages.
KEPT_SHARE, ALWAYS_KEPT_BYTES = 1 / 16, 2**13


class Move(NamedTuple):
    """A piece to be copied from `source` to `out`."""

    piece: Region
    out: Holder
    source: Holder


def with_gathers(moves: Sequence[Move], idle: View) -> list[Gather | Move]:
    """Replace moves by Gathers, where that is faster. They all pack one array, or all fill one.

    `idle` is flat scratch that holds nothing for now. The Gathers work there, so they need no
    scratch that strided copies would not.
    """
    if not have_gaps_in_rows(moves):
        return list(moves)
    moves = [move for move in moves if move.out is not move.source and region_size(move.piece)]
    # One Gather for a whole shard writes its rows in order, and so straight into their places.
    if len(moves) <= FEW_PIECES and not _are_packing(moves) and (whole := _gather(moves, idle)):
        return [whole]
    found: list[Gather | Move] = []
    for group in grouped_by_rows(moves).values():
        found += [gather] if (gather := _gather(group, idle)) else group
    return found


def have_gaps_in_rows(moves: Sequence[Move]) -> bool:
    """Tell whether any piece has two dims or more, and several runs on its last."""
    return any(len(piece) > 1 and len(piece[-1]) > 1 for piece, _, _ in moves)


def grouped_by_rows(moves: Sequence[Move]) -> dict[Region, list[Move]]:
    """Group the moves whose pieces differ only on the last dim, under their other dims."""
    groups: dict[Region, list[Move]] = {}
    for move in moves:
        groups.setdefault(move.piece[:-1], []).append(move)
    return groups


def _are_packing(moves: Sequence[Move]) -> bool:
    """Tell whether each out is just its piece, as a message is."""
    return all(move.out.region == move.piece for move in moves)


def have_short_runs(moves: Sequence[Move], itemsize: int) -> bool:
    """Tell whether pieces share rows in runs too short and irregular for strided copies."""
    kinds = {move.piece[-1] for move in moves}
    runs, width = sum(map(len, kinds)), sum([region_size((kind,)) for kind in kinds])
    if runs < max(LEAST_RUNS, 2 * len(kinds)) or width * itemsize > MOST_RUN_BYTES * runs:
        return False
    # If all are regular, strided copies go over each piece only once.
    return not all(is_regular(piece[-1], [a.region[-1], b.region[-1]]) for piece, a, b in moves)


def _gather(moves: Sequence[Move], idle: View) -> Gather | None:
    """Return one Gather for these moves, if there is one and it pays."""
    dtype = idle.buffer.dtype
    if not have_short_runs(moves, dtype.itemsize):
        return None
    kinds = list(dict.fromkeys([move.piece[-1] for move in moves]))  # the sets of columns
    runs, ends = sum(map(len, kinds)), []
    for _, *holders in moves:
        out, source = map(Matrix.of, holders)
        if not (out and source and out.buffer.dtype == source.buffer.dtype == dtype):
            return None
        ends.append((out, source))
    if _are_packing(moves):
        gather = _packing(moves, ends, idle)
    else:
        gather = _unpacking(moves, ends, kinds, idle)
    moved = sum([region_size(move.piece) for move in moves]) * dtype.itemsize
    if gather is None or gather.kept_bytes > max(KEPT_SHARE * moved, ALWAYS_KEPT_BYTES):
        return None
    return gather if max(map(len, gather.columns), default=0) <= MOST_RUN_UNITS * runs else None


def _packing(moves: Sequence[Move], ends: list[tuple[Matrix, Matrix]], idle: View) -> Gather | None:
    """Return the Gather that packs pieces of the same rows of one array."""
    (piece, _, holder), source = moves[0], ends[0][1]
    most = _most_rows(source.width, idle)
    if not most or source.width > MOST_READ * sum([out.width for out, _ in ends]):
        return None
    rows, picks = rows_of(piece, holder), Picks()
    if not all(out.has_together(range(out.height)) and out.height == len(rows) for out, _ in ends):
        return None
    wanted = [Columns.of(places(m.piece[-1], holder.region[-1]), source.width) for m in moves]
    room = Matrix.within(idle, most, source.width)
    for start, stop in itertools.pairwise(_cuts(rows, source, most)):
        band = picks.together(source, as_index(rows[start:stop]), room)
        for (out, _), columns in zip(ends, wanted):
            picks.take(out, range(start, stop), *band, columns)
    return picks.finished()


class _Arrival(NamedTuple):
    """A piece to unpack: where it is now, and which rows and kind of columns it is to fill."""

    source: Matrix
    rows: Ints
    columns: Columns | None  # None if the source is just this piece, as a message is
    at: Ints  # its rows among all those that the Gather writes
    kind: int


def _unpacking(
    moves: Sequence[Move], ends: list[tuple[Matrix, Matrix]], kinds: list[Runs], idle: View
) -> Gather | None:
    """Return the Gather that unpacks pieces into one array, if they fill whole rows of it."""
    holder, out = moves[0].out, ends[0][0]
    in_out = [rows_of(move.piece, holder) for move in moves]
    rows = merged(*in_out)
    laid = [places(kind, holder.region[-1]) for kind in kinds]
    filled = sum([region_size(move.piece) for move in moves])
    if sum(map(len, laid)) != out.width or filled != len(rows) * out.width:
        return None
    arrivals = []
    for (piece, _, held), (_, source), own in zip(moves, ends, in_out):
        its_rows, columns = rows_of(piece, held), None
        if held.region != piece or not source.has_together(as_index(its_rows)):
            columns = Columns.of(places(piece[-1], held.region[-1]), source.width)
        at, kind = rows.searchsorted(own), kinds.index(piece[-1])
        arrivals.append(_Arrival(source, its_rows, columns, at, kind))
    # The piece that stays is cut out of its shard first, while the table's memory is still free.
    arrivals.sort(key=lambda arrival: arrival.columns is None)
    if any(arrival.columns for arrival in arrivals[1:]):
        return None

    kept, widest = arrivals[0], max(out.width, arrivals[0].source.width)
    most, spare = _most_rows(widest, idle), 0
    while most:
        cuts = _cuts(rows, out, most)
        height = int(np.diff(cuts).max())
        if kept.columns:
            spare = int(np.diff(kept.at.searchsorted(cuts)).max()) * kept.columns.width
        if not out.has_together(as_index(rows)):
            spare = height * out.width
        if height * widest + spare <= idle.size:
            work = idle.part(0, height * widest)
            rest = idle.part(work.size, work.size + spare)
            return _unpacked_in_bands(out, rows, cuts, arrivals, laid, work, rest)
        most = height * 7 // 8
    return None


def _unpacked_in_bands(
    out: Matrix,
    rows: Ints,
    cuts: list[int],
    arrivals: list[_Arrival],
    laid: list[Ints],
    work: View,
    spare: View,
) -> Gather:
    """List the copies that fill `rows` of `out`. `laid` has where each kind of columns belongs."""

    def matrix(flat: View, width: int) -> Matrix:
        return Matrix.within(flat, flat.size // width, width)

    picks, table = Picks(), matrix(work, out.width)
    starts = list(itertools.accumulate(map(len, laid), initial=0))
    order = Columns.of(np.argsort(np.concatenate(laid)), out.width)
    # If the kinds take turns, as after blocks of 1, each is one strided view and needs no table.
    turns = len(laid)
    in_turns = order.unit == 1 and all(
        (np.diff(each) == turns).all() and each[0] < turns for each in laid
    )
    for start, stop in itertools.pairwise(cuts):
        for source, its_rows, columns, at, kind in arrivals:
            first, last = at.searchsorted((start, stop))
            if first == last:
                continue
            here, width = as_index(its_rows[first:last]), len(laid[kind])
            if columns:
                whole = picks.together(source, here, matrix(work, source.width))
                source, here = matrix(spare, width), range(last - first)
                picks.take(source, here, *whole, columns)
            if in_turns:
                lane = out.part(int(laid[kind][0]), out.width - int(laid[kind][0]))
                there = as_index(rows[at[first:last]])
                picks.copy(lane.in_units(1, turns), there, source.in_units(1), here)
            else:
                there = as_index(at[first:last] - start)
                picks.copy(table.part(starts[kind], width).in_rows(), there, source.in_rows(), here)
        if in_turns:
            continue
        band, there = range(stop - start), as_index(rows[start:stop])
        if out.has_together(there):
            picks.take(out, there, table, band, order)
        else:
            picks.take(room := matrix(spare, out.width), band, table, band, order)
            picks.copy(out.in_rows(), there, room.in_rows(), band)
    return picks.finished()


def _most_rows(width: int, idle: View) -> int:
    """Return the height of the tallest band that suits the cache and fits in `idle`."""
    return min(BAND_BYTES, idle.nbytes) // (width * idle.buffer.dtype.itemsize)


def _cuts(rows: Ints, matrix: Matrix, most: int) -> list[int]:
    """Cut a list of a matrix's rows into bands of at most `most`. Return where they start and end.

    A band of neighbours is used where it lies, which saves a copy. So if the rows come in long
    stretches, no band crosses a gap: rows 0, 1, 2, 3, 8, 9 in bands of 3 are cut at 0, 2, 4 and 6.
    """
    ends = stretch_ends(rows)
    if len(rows) * matrix.pitch < LONG_STRETCH_BYTES * (len(ends) - 1):
        ends = [0, len(rows)]
    cuts = [0]
    for start, stop in itertools.pairwise(ends):
        count = -(-(stop - start) // most)
        cuts += [start + (stop - start) * (band + 1) // count for band in range(count)]
    return cuts

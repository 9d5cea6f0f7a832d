"""Find the part of a local array that holds a piece of the tensor.

Tuples are made from lists here. One made from a generator is resized, and such tuples pile up in
CPython's free lists, which in a plan of many rounds can outweigh the scratch itself.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placements.regions import Region, Runs, region_shape, stored_starts
from planner.program.instructions import Buffer, Sizes, View


def row_major(shape: Sizes, itemsize: int) -> Sizes:
    """Return the strides of a C-contiguous array."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(strides[::-1])


class Holder(NamedTuple):
    """An array that holds `region` of the tensor, its first element at `offset` in a buffer."""

    buffer: Buffer
    region: Region
    offset: int
    strides: Sizes

    @staticmethod
    def packed(buffer: Buffer, region: Region, offset: int = 0) -> Holder:
        """Return a holder whose elements lie side by side, in row-major order."""
        return Holder(
            buffer, region, offset, row_major(region_shape(region), buffer.dtype.itemsize)
        )

    @staticmethod
    def line(flat: View) -> Holder:
        """Return a flat view as the holder of a whole 1-d tensor."""
        return Holder.packed(flat.buffer, (((0, flat.size),),), flat.offset)

    @staticmethod
    def strided(buffer: Buffer, region: Region, strides: Sizes | None) -> Holder:
        """Return the holder for a caller's array. Its buffer starts at its lowest address."""
        if strides is None:
            return Holder.packed(buffer, region)
        backwards = [(1 - n) * step for n, step in zip(region_shape(region), strides) if step < 0]
        return Holder(buffer, region, sum(backwards), strides)

    def transposed(self) -> Holder:
        """Return the same array with its dims in reverse order."""
        return Holder(self.buffer, self.region[::-1], self.offset, self.strides[::-1])

    def flat(self, piece: Region) -> View | None:
        """Return a piece as a flat view, if its elements lie side by side in row-major order."""
        itemsize = reach = self.buffer.dtype.itemsize
        offset = self.offset
        for runs, held, stride in zip(piece[::-1], self.region[::-1], self.strides[::-1]):
            if len(runs) == len(held) == 1:
                length, start = runs[0][1] - runs[0][0], runs[0][0] - held[0][0]
            elif len(stretches := _stretches(runs, [held])) == 1:
                length, (start,) = stretches[0]
            else:
                return None
            if length > 1 and stride != reach:
                return None
            offset += start * stride
            reach *= length
        return View(self.buffer, offset, (reach // itemsize,), (itemsize,))


def _stretches(runs: Runs, holders: Sequence[Runs]) -> list[tuple[int, Sizes]]:
    """Return (length, offset in each array), joining runs that are neighbours in all of them."""
    found: list[tuple[int, Sizes]] = []
    for (start, stop), offsets in zip(runs, zip(*[stored_starts(runs, held) for held in holders])):
        length = stop - start
        if found and all(b - a == found[-1][0] for a, b in zip(found[-1][1], offsets)):
            joined, offsets = found.pop()
            length += joined
        found.append((length, offsets))
    return found


class _Comb(NamedTuple):
    """`teeth` stretches of one length, evenly spaced in each array.

    Rows 0-1, 4-5 and 8-9 are one comb of three teeth. They are 4 apart in an array that holds all
    the rows, and 2 apart in one that holds just these.
    """

    length: int
    offsets: Sizes
    teeth: int = 1
    spacing: Sizes = ()


def _combs(runs: Runs, holders: Sequence[Runs]) -> list[_Comb]:
    """Group stretches so that a strided or cyclic layout takes one copy, not one for each run."""
    if len(runs) == 1 and all(len(held) == 1 for held in holders):
        [(start, stop)] = runs
        return [_Comb(stop - start, tuple([start - held[0][0] for held in holders]))]
    stretches = _stretches(runs, holders)
    period = _period(stretches)
    return [comb for first in range(period) for comb in _in_a_row(stretches[first::period])]


def _period(stretches: list[tuple[int, Sizes]]) -> int:
    """Return after how many stretches their lengths and gaps repeat, or 1 if they never do.

    Blocks of 3 and blocks of 7 meet in stretches of unequal lengths, but the pattern comes back
    every 42 rows on two ranks. Every fourth stretch, say, is then one comb. The first and the last
    stretch may be cut short, so they have no say.
    """
    inner = stretches[1:-1]
    marks = [(a[0], *map(operator.sub, b[1], a[1])) for a, b in itertools.pairwise(inner)]
    # The longest proper prefix that is also a suffix, as in Knuth, Morris and Pratt's search.
    borders = [0]
    for mark in marks[1:]:
        border = borders[-1]
        while border and marks[border] != mark:
            border = borders[border - 1]
        borders.append(border + (marks[border] == mark))
    return len(marks) - borders[-1] if borders[-1] else 1


def _in_a_row(stretches: list[tuple[int, Sizes]]) -> list[_Comb]:
    """Join each row of stretches that have one length and are evenly spaced."""
    combs: list[_Comb] = []
    for length, offsets in stretches:
        if combs and combs[-1].length == length:
            _, first, teeth, spacing = combs[-1]
            if teeth == 1:
                spacing = tuple([b - a for a, b in zip(first, offsets)])
            if all(a + teeth * gap == b for a, b, gap in zip(first, offsets, spacing)):
                combs[-1] = _Comb(length, first, teeth + 1, spacing)
                continue
        combs.append(_Comb(length, offsets))
    return combs


def is_regular(runs: Runs, holders: Sequence[Runs]) -> bool:
    """Tell whether runs are one comb in these arrays, but for a first and a last one cut short."""
    return len(_in_a_row(_stretches(runs, holders)[1:-1])) <= 1


def aligned(piece: Region, holders: Sequence[Holder]) -> Iterator[list[View]]:
    """Cover a piece with boxes, and yield each one as a view of it in every holder."""
    by_dim = [_combs(runs, held) for runs, *held in zip(piece, *[h.region for h in holders])]
    for combs in itertools.product(*by_dim):
        yield [_box(holder, combs, index) for index, holder in enumerate(holders)]


def _box(holder: Holder, combs: tuple[_Comb, ...], index: int) -> View:
    """Return a view with a dim for each comb's teeth, and one for the length of a tooth."""
    offset, shape, strides = holder.offset, [], []
    for (length, offsets, teeth, spacing), stride in zip(combs, holder.strides):
        offset += offsets[index] * stride
        if teeth > 1:
            shape.append(teeth)
            strides.append(spacing[index] * stride)
        shape.append(length)
        strides.append(stride)
    return View(holder.buffer, offset, tuple(shape), tuple(strides))

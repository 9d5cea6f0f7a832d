"""Find the part of a local array that holds a piece of the tensor.

Tuples are made from lists here. One made from a generator is resized, and such tuples pile up in
CPython's free lists, which in a plan of many rounds can outweigh the scratch itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placements.layout import region_shape
from placements.split import Region, Runs
from planner.backends.program import Reshape, View
from planner.cost.scratch import Buffer


class Array(NamedTuple):
    """An array that holds `region`: a whole shard, or what starts at `offset` in flat scratch."""

    buffer: Buffer
    region: Region
    offset: int = 0
    contiguous: bool = True

    def view(self) -> View:
        """Return the whole array."""
        if self.buffer <= Buffer.TARGET:
            return View(self.buffer, ())
        shape = region_shape(self.region)
        window = (slice(self.offset, self.offset + math.prod(shape)),)
        return View(self.buffer, (window, Reshape(shape)))

    def flat(self, piece: Region) -> Flat | None:
        """Return where a piece starts, if its elements lie side by side."""
        if not self.contiguous:
            return None
        start, spread = 0, False
        for runs, held in zip(piece, self.region):
            if len(runs) == len(held) == 1:
                (first, last), (low, high) = runs[0], held[0]
                length, offset, size = last - first, first - low, high - low
            elif len(stretches := _stretches(runs, [held])) == 1:
                (length, (offset,)), (size,) = stretches[0], region_shape((held,))
            else:
                return None
            if spread and length != size:
                return None
            start = start * size + offset
            spread = spread or length > 1
        return Flat(self.buffer, self.offset + start)


class Flat(NamedTuple):
    """A place in a buffer, counted in row-major elements."""

    buffer: Buffer
    offset: int

    def view(self, start: int, stop: int) -> View:
        """Return elements `start` to `stop` from here."""
        window = (slice(self.offset + start, self.offset + stop),)
        is_shard = self.buffer <= Buffer.TARGET
        return View(self.buffer, (Reshape((-1,)), window) if is_shard else (window,))


def _offsets(runs: Runs, held: Runs) -> Iterator[int]:
    """Yield where each run starts in an array that stores `held`."""
    at = stored = 0
    for start, _ in runs:
        while held[at][1] <= start:
            stored += held[at][1] - held[at][0]
            at += 1
        yield stored + start - held[at][0]


def _stretches(runs: Runs, holders: Sequence[Runs]) -> list[tuple[int, tuple[int, ...]]]:
    """Return (length, offset in each array), joining runs that are neighbours in all of them."""
    found: list[tuple[int, tuple[int, ...]]] = []
    for (start, stop), offsets in zip(runs, zip(*[_offsets(runs, held) for held in holders])):
        length = stop - start
        if found and all(b - a == found[-1][0] for a, b in zip(found[-1][1], offsets)):
            joined, offsets = found.pop()
            length += joined
        found.append((length, offsets))
    return found


class _Comb(NamedTuple):
    """`teeth` stretches of one length, evenly spaced in each array."""

    length: int
    offsets: tuple[int, ...]
    teeth: int
    strides: tuple[int, ...]


def _combs(runs: Runs, holders: Sequence[Runs]) -> list[_Comb]:
    """Group stretches so that a strided or cyclic layout takes one copy, not one for each run."""
    combs: list[_Comb] = []
    sizes = region_shape(tuple(holders))
    for length, offsets in _stretches(runs, holders):
        if combs and combs[-1].length == length:
            _, first, teeth, strides = combs[-1]
            if teeth == 1:
                strides = tuple([b - a for a, b in zip(first, offsets)])
            if all(
                a + teeth * stride == b and (teeth + 1) * stride <= size
                for a, b, stride, size in zip(first, offsets, strides, sizes)
            ):
                combs[-1] = _Comb(length, first, teeth + 1, strides)
                continue
        combs.append(_Comb(length, offsets, 1, (length,) * len(holders)))
    return combs


def aligned(piece: Region, arrays: Sequence[Array]) -> Iterator[tuple[tuple[int, ...], list[View]]]:
    """Cover a piece with boxes. Yield each one's shape, and a view of it in each array."""
    if all(len(runs) == 1 for region in (piece, *[a.region for a in arrays]) for runs in region):
        yield region_shape(piece), [_plain_box(array, piece) for array in arrays]
        return
    by_dim = [_combs(runs, held) for runs, *held in zip(piece, *[a.region for a in arrays])]
    for combs in itertools.product(*by_dim):
        shape = [n for c in combs for n in ((c.teeth, c.length) if c.teeth > 1 else (c.length,))]
        yield tuple(shape), [_box(array, combs, index) for index, array in enumerate(arrays)]


def _plain_box(array: Array, piece: Region) -> View:
    """Return the view in the usual case, where no dim has a gap."""
    cuts = [slice(a - low, b - low) for ((a, b),), ((low, _),) in zip(piece, array.region)]
    return View(array.buffer, (*array.view().path, tuple(cuts)))


def _box(array: Array, combs: tuple[_Comb, ...], index: int) -> View:
    """Slice out whole periods of each comb, split them into teeth, and slice the gaps away."""
    outer, inner = [], []
    split: list[int] = []
    for comb, size in zip(combs, region_shape(array.region)):
        start, stride = comb.offsets[index], comb.strides[index]
        early = max(0, start + comb.teeth * stride - size)
        outer.append(slice(start - early, start - early + comb.teeth * stride))
        if comb.teeth > 1:
            split.append(comb.teeth)
            inner.append(slice(None))
        split.append(stride)
        inner.append(slice(early, early + comb.length))
    path = (*array.view().path, tuple(outer))
    if len(split) > len(combs):
        path += (Reshape(tuple(split)), tuple(inner))
    return View(array.buffer, path)

"""Rounds: run a whole plan on one tile of the tensor at a time.

Every step moves elements without regard to their neighbours, so any subset of the tensor can go
through the plan alone. A tile takes a like part of every segment between the plan's cut points,
which shrinks all shards and all messages together.

A segment is a stretch of a dim that no layout of the plan cuts. If a dim of 8 is cut at 4, it has
two, and these are the tiles of two rounds:

    index                  0 1 2 3 | 4 5 6 7
    DimRounds(parts=2)     a a b b | a a b b     both ranks work in both rounds
    DimRounds(batches=2)   a a a a | b b b b     for when parts of one element are still too much
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.regions import Region, Runs
from placements.split import DimSplit, containing, merged, totals


class DimRounds(NamedTuple):
    """Each segment of a dim is cut into `parts`, and the segments are taken in `batches`."""

    parts: int = 1
    batches: int = 1


Rounds = tuple[DimRounds, ...]


class DimTiles:
    """The tiles of one dim, given all the ways in which a plan cuts it."""

    def __init__(self, splits: Sequence[DimSplit]) -> None:
        self._bounds = merged(*(split.segments().bounds for split in set(splits)))
        self._lengths = np.diff(self._bounds)
        self.finest = DimRounds(int(self._lengths.max(initial=1)), max(1, len(self._lengths)))

    def _batch(self, rounds: DimRounds) -> int:
        return -(-len(self._lengths) // rounds.batches)

    def longest(self, split: DimSplit, rounds: DimRounds) -> int:
        """Return a bound on how much of any block lies in any tile.

        A tile has at most one part of each of the block's segments, and at most one batch of parts.
        """
        bounds, owner = split.segments()
        parts = -(-self._lengths // rounds.parts)
        held = totals(owner[containing(bounds, self._bounds[:-1])], parts, split.blocks)
        return min(int(held.max()), self._batch(rounds) * int(parts.max(initial=0)))

    def tiles(self, rounds: DimRounds) -> Iterator[Runs]:
        """Yield the tiles that are not empty."""
        batch = self._batch(rounds)
        for first in range(0, len(self._lengths), batch):
            begins = self._bounds[:-1][first : first + batch]
            lengths = self._lengths[first : first + batch]
            step = -(-lengths // rounds.parts)
            for part in range(int((-(-lengths // step)).max())):
                starts = begins + part * step
                stops = np.minimum(starts + step, begins + lengths)
                some = starts < stops
                yield (*zip(starts[some].tolist(), stops[some].tolist()),)


def dim_tiles(layouts: Sequence[Layout]) -> list[DimTiles]:
    """Return the tiles of each dim for a plan that passes through `layouts`."""
    return [DimTiles(splits) for splits in zip(*(layout.dim_splits for layout in layouts))]


def tiles(layouts: Sequence[Layout], rounds: Rounds) -> Iterator[Region]:
    """Yield each round's tile. Nothing is listed ahead, as there may be millions."""
    dims = dim_tiles(layouts)

    def from_dim(index: int) -> Iterator[Region]:
        if index == len(dims):
            return iter([()])
        whole = [((0, layouts[0].shape[index]),)]
        own = whole if rounds[index] == DimRounds() else dims[index].tiles(rounds[index])
        return itertools.chain.from_iterable(
            ((runs, *rest) for rest in from_dim(index + 1)) for runs in own
        )

    return from_dim(0)

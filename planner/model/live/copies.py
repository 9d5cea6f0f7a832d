"""Which parts of a live source are taken for copies of each other, and whether they really are.

A plan reads any one replica of a shard, and reads a tied head from the embedding. The ranks compare
checksums to see that this loses nothing. Two copies may be cut in different ways, so a checksum is
of a *cell*: a box that lies between neighbouring cuts of all the copies. An embedding in two blocks
of rows and a head in two blocks of columns have four cells, and each is compared by itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Box, Shape, box_index, relative_box
from planner.errors import PlanError
from planner.model.pieces import Piece, StoredArray


class Cell(NamedTuple):
    """A box of the logical tensor `tensor`, which is `index` of a piece of the array `array`."""

    tensor: str
    box: Box
    array: str
    piece: Piece
    index: Any
    dtype: np.dtype[Any]  # the narrowest that any copy has, in which all are compared


class Checksum(NamedTuple):
    """What a rank tells the others of one cell."""

    tensor: str
    box: Box
    array: str
    digest: bytes


class _Holding(NamedTuple):
    rank: int
    array: StoredArray
    piece: Piece


class Copies:
    """The tensors that a source holds more than once.

    `held` has each array with its rank. `origins` leads from each logical tensor that matters to
    the one that it must equal, which is itself unless it is tied.
    """

    def __init__(
        self,
        held: Sequence[tuple[int, StoredArray]],
        origins: Mapping[str, str],
        shapes: Mapping[str, Shape],
    ) -> None:
        found: dict[str, list[_Holding]] = {}
        for rank, array in held:
            for piece in array.pieces:
                if (origin := origins.get(piece.tensor)) is not None:
                    found.setdefault(origin, []).append(_Holding(rank, array, piece))
        self._holdings = {
            name: holdings
            for name, holdings in found.items()
            if sum(math.prod(it.piece.shape) for it in holdings) > math.prod(shapes[name])
        }
        self.names = list(self._holdings)

    def loose_ties(self) -> list[str]:
        """Return the tensors that one rank has under two names, in separate memory.

        Such a head has come untied. It equals the embedding until the first step of training.
        """
        return [
            name
            for name, holdings in self._holdings.items()
            if len({(it.rank, it.array.name) for it in holdings})
            > len({it.rank for it in holdings})
        ]

    def cells(self, rank: int, names: Sequence[str]) -> Iterator[Cell]:
        """Yield the cells of these tensors that a rank must take checksums of."""
        for name in names:
            holdings = self._holdings[name]
            boxes = {it.piece.box for it in holdings}
            cuts = [sorted({end for run in runs for end in run}) for runs in zip(*boxes)]
            dtypes = {it.array.dtype for it in holdings}
            dtype = min(dtypes, key=lambda it: (it.itemsize, it.name))
            for holder, array, piece in holdings:
                if holder == rank:
                    for box, index in _cells_in(piece.box, cuts):
                        yield Cell(name, box, array.name, piece, index, dtype)


def _cells_in(box: Box, cuts: list[list[int]]) -> Iterator[tuple[Box, Any]]:
    """Yield each cell of a box, with its index from the box's own corner.

    >>> [cell for cell, _ in _cells_in(((2, 8),), [[0, 2, 5, 8]])]
    [((2, 5),), ((5, 8),)]
    """
    runs = [
        itertools.pairwise([at for at in on_dim if start <= at <= stop])
        for (start, stop), on_dim in zip(box, cuts)
    ]
    for cell in itertools.product(*runs):
        yield cell, box_index(relative_box(cell, box))


def check_equal(checksums: Sequence[Sequence[Checksum]]) -> None:
    """Refuse copies that differ, given the checksums of each rank."""
    seen: dict[tuple[str, Box], tuple[int, Checksum]] = {}
    for rank, own in enumerate(checksums):
        for it in own:
            first_rank, first = seen.setdefault((it.tensor, it.box), (rank, it))
            if first.digest == it.digest:
                continue
            if first.array != it.array:
                raise tie_error(
                    f"rank {first_rank}'s {first.array!r}", f"rank {rank}'s {it.array!r}"
                )
            raise PlanError(
                f"the source's {it.array!r} differs between ranks {first_rank} and {rank}, which "
                "would be taken for replicas. If they hold shards, say so with src_rules; if they "
                "are pipeline stages, give the layers their global numbers; if one rank's values "
                "are meant, as for BatchNorm's statistics, broadcast them first, or pass a dict "
                "that has the tensor on that rank alone"
            )


def tie_error(one: str, other: str) -> PlanError:
    """Word the error for two tensors of the source that are taken for one, and differ."""
    return PlanError(
        f"{one} and {other} differ in the source, and the config or the rules tie them, so one "
        "would be lost; tie them in the model, or set tie_word_embeddings to false and give the "
        "target a head of its own"
    )

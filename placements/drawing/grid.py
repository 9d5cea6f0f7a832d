"""Two dims of a layout as a grid of cells, each with the ranks that hold it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from placements.errors import PlacementError, brief
from placements.holdings import Holdings, op_runs
from placements.ranks import rank_list_text
from placements.reading import dim_index
from placements.split import DimSplit, containing

if TYPE_CHECKING:
    from placements.layout import Layout

_MOST_RUNS = 4


def most_cut_dims(layouts: Sequence[Layout], but: Collection[int] = ()) -> tuple[int, ...]:
    """Return the two dims, or as many as there are, that tell the most about these layouts."""
    cuts = [
        sum(dim.blocks - 1 for dim in splits) for splits in zip(*(x.dim_splits for x in layouts))
    ]
    free = [dim for dim in range(len(cuts)) if dim not in but]
    return tuple(sorted(sorted(free, key=lambda dim: -cuts[dim])[:2]))


def abridged(ranks: str, room: int) -> str:
    """Cut a list of ranks short, between two numbers and never inside one."""
    ends = [at for at, mark in enumerate(ranks[: room + 12]) if mark in ",|-"]
    if len(ranks) <= room or not ends:
        return ranks
    return ranks[: max((at for at in ends if at + 2 <= room), default=ends[0])] + ".."


def _first_ranks(holders: list[list[int]], most: int, room: int) -> str:
    """Name only the first rank of each addend, and of up to `most` addends as many as fit.

    One | always stays, so that addends are not read as replicas.

    >>> _first_ranks([[0, 4], [1, 5], [2, 6]], most=3, room=10)
    '0..|1..|..'
    """
    firsts = [f"{ranks[0]}.." if len(ranks) > 1 else str(ranks[0]) for ranks in holders[:most]]
    while True:
        text = "|".join(firsts if len(firsts) == len(holders) else [*firsts, ".."])
        if len(text) <= room or len(firsts) == 1:
            return text
        firsts.pop()


class Grid:
    """`dims` are the rows and the columns; one dim alone runs across. Others are fixed by `at`."""

    def __init__(
        self,
        layout: Layout,
        dims: Sequence[int] | None = None,
        at: Mapping[int, int] | None = None,
    ) -> None:
        shape = layout.shape
        self.layout = layout
        fixed = {dim_index(dim, shape, f"dim {dim}"): index for dim, index in (at or {}).items()}
        given = most_cut_dims([layout], but=fixed) if dims is None else dims
        self.dims = [dim_index(dim, shape, f"dim {dim}") for dim in given]
        if len(self.dims) > 2 or len(set(self.dims)) < len(self.dims):
            raise PlacementError(
                f"a picture shows one dim or two different ones, not {brief(dims)}"
            )
        self.at = {dim: 0 for dim in range(layout.ndim) if dim not in self.dims}
        for dim, index in fixed.items():
            if dim in self.dims:
                raise PlacementError(f"dim {dim} cannot be both drawn and fixed at an index")
            if not -shape[dim] <= index < shape[dim]:
                raise PlacementError(f"index {index} is outside dim {dim}, of length {shape[dim]}")
            self.at[dim] = index % shape[dim]
        splits = [DimSplit(1)] * (2 - len(self.dims)) + [
            layout.dim_splits[dim] for dim in self.dims
        ]
        self.rows, self.columns = (split.segments() for split in splits)
        self._held = held = Holdings(layout)
        self._rank_range = int(held.ranks.min()), int(held.ranks.max())
        self._by_block = np.lexsort((held.ranks, held.addend, held.block)).reshape(held.blocks, -1)

    def holders(self, row: int, column: int) -> list[list[int]]:
        """Return, for each addend of a cell, the ranks that hold it."""
        owners = [self.rows.owner[row], self.columns.owner[column]][2 - len(self.dims) :]
        drawn = dict(zip(self.dims, owners))
        block = 0
        for index, dim in enumerate(self.layout.dim_splits):
            if index not in drawn:
                bounds, owner = dim.segments()
                drawn[index] = owner[containing(bounds, np.array([self.at[index]]))[0]]
            block = block * dim.blocks + int(drawn[index])
        ranks = self._held.ranks[self._by_block[block]]
        found: list[list[int]] = ranks.reshape(self._held.addends, -1).tolist()
        return found

    def label(self, holders: list[list[int]], width: int) -> str:
        """Return `0,4` for replicas and `sum(0,4|1,5)` for addends, cut short to `width`."""
        addends = [rank_list_text(ranks) for ranks in holders[: max(width, 2)]]
        ops = ",".join(op for op, _ in op_runs(self.layout))
        if not ops:
            return abridged(addends[0], width)
        room = width - len(ops) - 2
        text = "|".join(addends)
        if len(text) > room or len(addends) < len(holders):
            text = _first_ranks(holders, len(addends), room)
        return f"{ops}({text})"

    def notes(self) -> list[str]:
        """Return what a reader needs to know that the cells do not show."""
        held, notes = self._held, []
        if not math.prod(self.layout.shape):
            return ["the tensor has no elements"]
        if self.dims:
            ways = ["down", "across"][2 - len(self.dims) :]
            notes.append(", ".join(f"dim {dim} runs {way}" for dim, way in zip(self.dims, ways)))
        if fixed := [
            f"dim {dim} = {i}" for dim, i in self.at.items() if self.layout.dim_splits[dim].cuts
        ]:
            notes.append(f"this is the slice at {', '.join(fixed)}; other ranks hold other slices")
        if held.replicas > 1:
            notes.append(f"each block has {held.replicas} replicas")
        if held.addends > 1:
            notes.append(
                f"Partial: each block is the reduction of {held.addends} addends, split by |"
            )
        if len(empty := np.sort(held.ranks[held.size == 0])):
            gaps = np.flatnonzero(np.diff(empty) > 1)
            listed = len(empty) if len(gaps) < _MOST_RUNS else int(gaps[_MOST_RUNS - 1]) + 1
            more = f" and {len(empty) - listed} more" if len(empty) > listed else ""
            noun = "rank" if len(empty) == 1 else "ranks"
            notes.append(f"empty shards: {noun} {rank_list_text(empty[:listed].tolist())}{more}")
        return notes

    def hue(self, rank: int) -> int:
        """Return a rank's place on the colour wheel.

        Among few ranks, the golden angle keeps neighbours apart. Among many that would blur to
        grey, so the wheel is gone round once.
        """
        first, last = self._rank_range
        is_few = len(self._held.ranks) <= 32
        turn = rank * 137.508 if is_few else (rank - first) * 320 / (last - first)
        return round(turn + 210) % 360

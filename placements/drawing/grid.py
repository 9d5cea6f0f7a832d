"""Two dims of a layout as a grid of cells, each with the ranks that hold it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from placements.errors import PlacementError, brief
from placements.holdings import Holdings, op_runs
from placements.reading import dim_index
from placements.split import DimSplit, containing
from placements.text.writing import ranks_text

if TYPE_CHECKING:
    from placements.layout import Layout


def most_cut_dims(layouts: Sequence[Layout]) -> tuple[int, ...]:
    """Return the two dims, or as many as there are, that tell the most about these layouts."""
    cuts = [sum(dim.blocks - 1 for dim in splits) for splits in zip(*(x._dims for x in layouts))]
    return tuple(sorted(sorted(range(len(cuts)), key=lambda dim: -cuts[dim])[:2]))


def abridged(ranks: str, room: int) -> str:
    """Cut a list of ranks short, between two numbers and never inside one."""
    ends = [at for at, mark in enumerate(ranks[: room + 12]) if mark in ",|-"]
    if len(ranks) <= room or not ends:
        return ranks
    return ranks[: max((at for at in ends if at + 2 <= room), default=ends[0])] + ".."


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
        given = most_cut_dims([layout]) if dims is None else dims
        self.dims = [dim_index(dim, shape, f"dim {dim}") for dim in given]
        if len(self.dims) > 2 or len(set(self.dims)) < len(self.dims):
            raise PlacementError(
                f"a picture shows one dim or two different ones, not {brief(dims)}"
            )
        self.at = {dim: 0 for dim in range(layout.ndim) if dim not in self.dims}
        for key, index in (at or {}).items():
            dim = dim_index(key, shape, f"dim {key}")
            if dim in self.dims or not 0 <= index < shape[dim]:
                raise PlacementError(
                    f"cannot fix dim {dim} at {index}: it must be a dim that is not drawn, "
                    f"and the index must be below its length, {shape[dim]}"
                )
            self.at[dim] = index
        splits = [DimSplit(1)] * (2 - len(self.dims)) + [layout._dims[dim] for dim in self.dims]
        self.rows, self.columns = (split.segments() for split in splits)
        self._held = held = Holdings(layout)
        self._rank_range = int(held.ranks.min()), int(held.ranks.max())
        self._by_block = np.lexsort((held.ranks, held.addend, held.block)).reshape(held.blocks, -1)

    def holders(self, row: int, column: int) -> list[list[int]]:
        """Return, for each addend of a cell, the ranks that hold it."""
        owners = [self.rows.owner[row], self.columns.owner[column]][2 - len(self.dims) :]
        drawn = dict(zip(self.dims, owners))
        block = 0
        for index, dim in enumerate(self.layout._dims):
            if index not in drawn:
                bounds, owner = dim.segments()
                drawn[index] = owner[containing(bounds, np.array([self.at[index]]))[0]]
            block = block * dim.blocks + int(drawn[index])
        ranks = self._held.ranks[self._by_block[block]]
        found: list[list[int]] = ranks.reshape(self._held.addends, -1).tolist()
        return found

    def label(self, holders: list[list[int]], width: int) -> str:
        """Return `0,4` for replicas and `sum(0,4|1,5)` for addends, cut short to `width`."""
        text = "|".join(ranks_text(ranks) for ranks in holders[: max(width, 2)])
        ops = ",".join(op for op, _ in op_runs(self.layout))
        text = abridged(text, width - (len(ops) + 2 if ops else 0))
        return f"{ops}({text})" if ops else text

    def notes(self) -> list[str]:
        """Return what a reader needs to know that the cells do not show."""
        held, notes = self._held, []
        if not math.prod(self.layout.shape):
            return ["the tensor has no elements"]
        if self.dims:
            ways = ["down", "across"][2 - len(self.dims) :]
            notes.append(", ".join(f"dim {dim} runs {way}" for dim, way in zip(self.dims, ways)))
        if fixed := [
            f"dim {dim} = {i}" for dim, i in self.at.items() if self.layout._dims[dim].cuts
        ]:
            notes.append(f"this is the slice at {', '.join(fixed)}; other ranks hold other slices")
        if held.replicas > 1:
            notes.append(f"each block has {held.replicas} replicas")
        if held.addends > 1:
            notes.append(
                f"Partial: each block is the reduction of {held.addends} addends, split by |"
            )
        if len(empty := np.sort(held.ranks[held.size == 0])):
            more = f" and {len(empty) - 32} more" * (len(empty) > 32)
            notes.append(f"empty shards: rank {ranks_text(empty[:32].tolist())}{more}")
        return notes

    def hue(self, rank: int) -> int:
        """Return a rank's place on the colour wheel.

        Among few ranks, the golden angle keeps neighbours apart. Among many that would blur to
        grey, so the wheel is gone round once.
        """
        first, last = self._rank_range
        turn = (
            rank * 137.508 if len(self._held.ranks) <= 32 else (rank - first) * 320 / (last - first)
        )
        return round(turn + 210) % 360

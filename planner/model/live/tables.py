"""Find each logical tensor's layout from the pieces of it that the ranks turn out to hold.

No mesh is needed for that. So a slice of a mesh, a pipeline stage, one replica of several, and one
expert of a sharded stack are all the same case.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from placements import Layout, Placement, ProcessMesh, Replicate, Shard
from placements.ranks import ranks_text
from placements.regions import Box, Region, Run, Runs, Shape
from planner.errors import PlanError
from planner.model.pieces import StoredArray
from planner.model.stored.both_ways import StoredModel
from planner.model.stored.flat import flattened_pieces
from planner.model.tensors import DType

_Regions = dict[int, Region]  # by rank


class LiveModel(StoredModel):
    """A stored model that is filled array by array, with `add`, and then `settle`d."""

    def __init__(self, side: str) -> None:
        self._specs: dict[str, tuple[Shape, DType]] = {}
        self._layouts: dict[str, Layout] = {}
        super().__init__(self._specs, self._layouts)
        self.is_plain, self._side = False, side
        self.shapes: dict[str, Shape] = {}  # of every logical tensor, an empty one too
        self._held: dict[int, dict[str, StoredArray]] = {}
        # (rank, array) for each tied head that the rules take for the embedding, and never read
        self.unread: list[tuple[int, StoredArray]] = []
        self._flattened: dict[str, Shape] = {}
        self._cuts: dict[tuple[int, str], str] = {}
        # Ranks that hold a tensor alike are one group. Each group has all of it, once or more.
        self._groups: dict[str, dict[tuple[str, DType], _Regions]] = {}

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that hold something, if only padding."""
        return tuple(sorted(self._held))

    def _arrays(self, rank: int, with_pieces: bool) -> Iterator[StoredArray]:
        return iter(self._held.get(rank, {}).values())

    def flatten_like(self, model: StoredModel) -> None:
        """Take for vectors the tensors that are flattened in `model`."""
        self._flattened |= model.flattened_shapes()

    def add(self, rank: int, array: StoredArray, cut: str) -> None:
        """Note one array of a rank. Those with the same `cut` are parts of one layout."""
        if 0 in array.shape:
            return
        self._held.setdefault(rank, {})[array.name] = array
        self._cuts[rank, array.name] = cut
        boxes: dict[str, list[Box]] = {}
        for piece in flattened_pieces(array.pieces, self._flattened):
            boxes.setdefault(piece.tensor, []).append(piece.box)
        for tensor, own in boxes.items():
            group = self._groups.setdefault(tensor, {}).setdefault((cut, array.dtype), {})
            group[rank] = tuple(map(joined_runs, zip(*own)))

    def settle(self) -> dict[str, str]:
        """Work out the layouts. A source needs one whole copy of a tensor, and any will do.

        A target must fill every copy, and a plan has one target layout for each name. So a second
        group gets a name of its own. Return those names, each with the tensor that it copies.
        """
        known: dict[object, Layout | None] = {}
        copies: dict[tuple[str, str, DType], str] = {}
        is_target = self._side == "target"
        for tensor, groups in self._groups.items():
            shape = self.shapes[tensor]
            for (cut, dtype), regions in groups.items():
                if (key := (shape, dtype, *regions.items())) not in known:
                    known[key] = layout_from_regions(shape, dtype, regions, all_ranks=is_target)
                if (layout := known[key]) is None:
                    if is_target:
                        raise self._incomplete(tensor)
                    continue
                name = tensor
                if name in self._specs and is_target:
                    name = copies[tensor, cut, dtype] = f"{tensor} (copy {len(copies) + 1})"
                self._specs.setdefault(name, (shape, dtype))
                self._layouts.setdefault(name, layout)
            if tensor not in self._specs:
                raise self._incomplete(tensor)
        for name, shape in self.shapes.items():
            if name not in self._specs and 0 not in shape:
                raise PlanError(f"no rank of the {self._side} holds any of {name!r}")
        if copies:
            self._rename(copies)
        return {name: tensor for (tensor, _, _), name in copies.items()}

    def _rename(self, copies: Mapping[tuple[str, str, DType], str]) -> None:
        for (rank, name), cut in self._cuts.items():
            array = self._held[rank][name]
            pieces = [
                it._replace(tensor=copies.get((it.tensor, cut, array.dtype), it.tensor))
                for it in array.pieces
            ]
            self._held[rank][name] = array._replace(pieces=tuple(pieces))

    def _incomplete(self, tensor: str) -> PlanError:
        held = "; ".join(
            f"{ranks_text(sorted(regions))} as {dtype}" + (f" under {cut}" if cut else "")
            for (cut, dtype), regions in self._groups[tensor].items()
        )
        return PlanError(
            f"the {self._side}'s shards of {tensor!r} do not make up whole copies of its "
            f"{list(self.shapes[tensor])}, being on {held}; every rank with a shard must be in "
            "the group and pass it, with one dtype"
        )


def joined_runs(runs: Iterable[Run]) -> Runs:
    """Return distinct runs in order, with neighbours made one."""
    found: list[Run] = []
    for start, stop in sorted(set(runs)):
        found.append((found.pop()[0] if found and found[-1][1] == start else start, stop))
    return tuple(found)


def layout_from_regions(
    shape: Shape, dtype: DType, regions: _Regions, *, all_ranks: bool
) -> Layout | None:
    """Return the layout in which ranks own these regions, or None if they leave a gap.

    A layout holds each shard equally often. Spare replicas are left out, or with `all_ranks`
    refused.

    >>> rows = {4: (((0, 3),),), 2: (((3, 4),),), 5: (((0, 3),),), 7: (((3, 4),),)}
    >>> layout = layout_from_regions((4,), np.dtype("float32"), rows, all_ranks=True)
    >>> layout.mesh.mesh.tolist(), layout.owned(7)
    ([[4, 2], [5, 7]], (((3, 4),),))
    """
    holders: dict[Region, list[int]] = {}
    for rank in sorted(regions):
        holders.setdefault(regions[rank], []).append(rank)
    blocks = [sorted(set(on_dim)) for on_dim in zip(*holders)]
    if len(blocks) != len(shape):  # a flat buffer's pieces are of the flattened tensor
        shape = (math.prod(shape),)
    copies = min(map(len, holders.values()))
    is_lopsided = copies * len(holders) < len(regions)
    if len(holders) < math.prod(map(len, blocks)) or (all_ranks and is_lopsided):
        return None
    axes = {"copies": copies} if copies > 1 or len(holders) == 1 else {}
    placements: list[Placement] = [Replicate()] * len(axes)
    sizes = {}
    for dim, (length, on_dim) in enumerate(zip(shape, blocks)):
        if (cells := _cells(length, on_dim)) is None:
            return None
        if (count := len(on_dim)) > 1:
            axes[f"dim{dim}"] = count
            placements.append(Shard(dim, split_factor=len(cells) // count))
            if min(cells) < max(cells):
                sizes[dim] = cells
    ranks = np.array([holders[region][:copies] for region in itertools.product(*blocks)])
    mesh = ProcessMesh(ranks.T.reshape(list(axes.values())), list(axes))
    return Layout(mesh, placements, shape=shape, dtype=dtype, sizes=sizes or None)


def _cells(length: int, blocks: list[Runs]) -> list[int] | None:
    """Return the sizes of cells that are dealt to the blocks in turn, or None if there is a gap.

    Empty cells let any block be skipped, so this can say any order.

    >>> _cells(6, [((0, 1), (3, 6)), ((1, 3),)])
    [1, 2, 3, 0]
    """
    cells: list[int] = []
    end = 0
    for (start, stop), block in sorted((run, at) for at, runs in enumerate(blocks) for run in runs):
        if start != end:
            return None
        cells += [0] * ((block - len(cells)) % len(blocks)) + [stop - start]
        end = stop
    return cells + [0] * (-len(cells) % len(blocks)) if end == length else None

"""Cut a model into flows. A flow is all the bytes that have the same holders and the same targets.

Say that a tensor of 8 rows goes from Shard(0) on ranks 0 and 1 to Replicate on ranks 2 and 3. Rows
0:4 are one piece, from {0} to {2, 3}, and rows 4:8 are another, from {1} to {2, 3}. A thousand
such tensors have two thousand pieces and still only two flows, so routing them is no more work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from placements import Layout, ProcessMesh
from placements.holdings import index_along
from placements.mesh import Ints
from placements.regions import Region, flat_range, intersect
from placements.split import DimSplit, overlay, totals
from planner.errors import PlanError
from planner.model.sync.rank_sets import ByNode, RankSets, distinct

MAX_DELIVERIES = 2**25
_ITEMSIZES = 64  # more than the bytes of any element


class Problem(NamedTuple):
    """Tensors that all go from one layout to another."""

    src: Layout
    dst: Layout
    names: tuple[str, ...]


class TensorPart(NamedTuple):
    """Part of a tensor: for each dim, [start, stop) runs of its global indices."""

    name: str
    region: Region


def check_deliveries(count: int) -> None:
    """Refuse a table of pieces and their receivers that would not fit in a few GiB."""
    if count > MAX_DELIVERIES:
        raise PlanError(
            f"these meshes make {count} pairs of a piece and a receiver, past the limit of "
            f"{MAX_DELIVERIES}; plan fewer replicas at a time, or single tensors with plan_reshard"
        )


def _overlaps(src: Sequence[DimSplit], dst: Sequence[DimSplit]) -> tuple[Ints, Ints, Ints]:
    """Return the source block, the target block and the element count of every piece.

    A piece is what one source block shares with one target block. If 6 elements go from 2 blocks
    to 3, the pieces are (0, 0, 2), (0, 1, 1), (1, 1, 1) and (1, 2, 2), returned as three columns.
    With several dims, the pieces are every combination of those of each dim.
    """
    by_dim = []
    for old, new in zip(src, dst):
        lengths, first, second = overlay(old, new)
        pairs, index = distinct(first * new.blocks + second)
        by_dim.append((*divmod(pairs, new.blocks), totals(index, lengths, len(pairs))))
    check_deliveries(math.prod(len(sizes) for _, _, sizes in by_dim))
    before, after, elements = np.zeros(1, np.int64), np.zeros(1, np.int64), np.ones(1, np.int64)
    for old, new, (first, second, sizes) in zip(src, dst, by_dim):
        before = np.add.outer(before * old.blocks, first).ravel()
        after = np.add.outer(after * new.blocks, second).ravel()
        elements = np.multiply.outer(elements, sizes).ravel()
    return before, after, elements


class Flows:
    """The flows of some problems, as arrays with one entry for each flow.

        holders, targets  the numbers, in `sets`, of the seats that have it and that want it
        length            its bytes
        itemsize          the bytes of each of its elements
        receiver_count    how many of its targets are not holders too

    `deliveries` lists each pair of a flow and a seat that must receive it, as two columns.

    A flow's bytes are in a fixed order: problem by problem, tensor by tensor, and each piece
    row-major. Flows of wider elements come first, so that every element stays aligned when several
    flows are packed into one message.
    """

    def __init__(self, problems: Sequence[Problem], ranks: Ints) -> None:
        self.problems, self.ranks, self.sets = problems, ranks, RankSets()
        self._blocks: dict[tuple[ProcessMesh, tuple[int, ...]], Ints] = {}
        problem, holders, targets, size = self._pieces()
        itemsize = np.array([p.src.dtype.itemsize for p in problems], np.int64)[problem]
        copies = np.array([len(p.names) for p in problems], np.int64)[problem]
        count = max(len(self.sets), 1)
        # Pieces with equal keys are one flow. The key sorts by width, holders and targets.
        keys, flow = distinct(((_ITEMSIZES - itemsize) * count + holders) * count + targets)
        self.itemsize = _ITEMSIZES - keys // count**2
        self.holders, self.targets = keys // count % count, keys % count
        self.length = totals(flow, size * copies, len(keys))
        order = np.argsort(flow, kind="stable")
        self._problem, self._size = problem[order], size[order]
        self._first = np.searchsorted(flow[order], np.arange(len(keys) + 1))
        check_deliveries(int(self.sets.sizes(self.targets).sum()))
        which, seat = self.sets.members(self.targets)
        # With each rank as its own node, a target has no group of holders if it is not a holder.
        lacks = ByNode(self.sets, ranks).group_on_node_of(self.holders[which], seat) < 0
        self.deliveries = which[lacks], seat[lacks]
        self.receiver_count = np.bincount(which[lacks], minlength=len(keys))
        # The bytes that one tensor of each problem puts on the network.
        self.moved = totals(problem, size * self.receiver_count[flow], len(problems))

    def _pieces(self) -> tuple[Ints, ...]:
        """Return the problem, the holders, the targets and the bytes of every piece."""
        known: dict[object, tuple[Ints, Ints, Ints]] = {}  # pipeline stages share their cuts
        columns = [np.zeros((4, 0), np.int64)]
        count = 0
        for number, (src, dst, _) in enumerate(self.problems):
            if not src.nbytes or src == dst:
                continue
            if (key := (src.dim_splits, dst.dim_splits)) not in known:
                known[key] = _overlaps(*key)
            before, after, elements = known[key]
            check_deliveries(count := count + len(elements))
            ends = self._sets_of(src)[before], self._sets_of(dst)[after]
            sizes = elements * src.dtype.itemsize
            columns.append(np.stack([np.full(len(sizes), number), *ends, sizes]))
        return tuple(np.concatenate(columns, axis=1))

    def _sets_of(self, layout: Layout) -> Ints:
        """For each block of a layout, return the number of the set of seats that replicate it."""
        mesh, axes = layout.mesh, tuple(cut.axis for dim in layout.dim_splits for cut in dim.cuts)
        if (mesh, axes) not in self._blocks:
            seats = np.searchsorted(self.ranks, mesh.mesh.ravel())
            rows = seats[np.lexsort((seats, index_along(mesh, axes)))]
            blocks = math.prod(mesh.shape[axis] for axis in axes)
            self._blocks[mesh, axes] = self.sets.number(rows.reshape(blocks, -1).tolist())
        return self._blocks[mesh, axes]

    def pieces(self, flow: int, start: int, stop: int) -> Iterator[TensorPart]:
        """Yield, in order, the parts of tensors that are bytes `start` to `stop` of a flow.

        If a flow is 16 bytes of tensor a and then 16 of tensor b, bytes 8 to 32 are the second
        half of a's piece and all of b's.
        """
        sets, itemsize = self.sets, int(self.itemsize[flow])
        holder, target = (
            int(self.ranks[sets.seats[sets.starts[end[flow]]]])
            for end in (self.holders, self.targets)
        )
        mine = slice(self._first[flow], self._first[flow + 1])
        for problem, size in zip(self._problem[mine].tolist(), self._size[mine].tolist()):
            src, dst, names = self.problems[problem]
            if start < size * len(names):
                whole = intersect(src.owned(holder), dst.owned(target))
                for index in range(max(start, 0) // size, min(len(names), -(-stop // size))):
                    first, last = max(start - index * size, 0), min(stop - index * size, size)
                    if last - first == size:
                        yield TensorPart(names[index], whole)
                        continue
                    for region in flat_range(whole, first // itemsize, last // itemsize):
                        yield TensorPart(names[index], region)
            # Count from the start of the next problem's bytes.
            start, stop = start - size * len(names), stop - size * len(names)
            if stop <= 0:
                return

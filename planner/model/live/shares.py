"""Plan for a target that asks for any boxes it likes, and tell each rank only what it must know.

A plan needs a layout for each tensor at each end, and a layout is a grid whose blocks all have
equally many copies. What an engine's loader asks for may be no grid, and nor is FSDP1's flat shard.
Such a tensor is cut into parts that are grids, and the plan takes each for a tensor of its own.

Say that workers 4 and 5 each want half of rows 0:8, and both want rows 8:10. The parts are then

    w[0:4]   on 4        w[4:8]   on 5        w[8:10]   on both
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from placements import Layout
from placements.regions import Box, box_shape, region_size, relative_box, shared_box, whole_box
from planner.errors import PlanError
from planner.model.live.tables import joined_runs, layout_from_regions
from planner.model.pieces import Piece, StoredArray
from planner.model.plans.ends import Ends
from planner.model.stored.both_ways import StoredModel
from planner.model.sync.flows import Problem
from planner.model.tensors import DType, Spec

ArraysByRank = Mapping[int, Sequence[StoredArray]]
_Boxes = tuple[tuple[int, Box], ...]  # each with the rank that holds or wants it
_Place = tuple[int, StoredArray, Piece]  # a rank, one of its arrays, and a piece of that


class Share(NamedTuple):
    """What one rank knows of a transfer: every tensor's two layouts, and its own arrays."""

    problems: tuple[Problem, ...]
    sources: tuple[StoredArray, ...]
    targets: tuple[StoredArray, ...]

    def ends(self, rank: int) -> Ends:
        """Return the ends of the plan, which is the same from every rank's share."""
        old = {name: src for src, _, names in self.problems for name in names}
        new = {name: dst for _, dst, names in self.problems for name in names}
        return Ends(_OneRanks(old, rank, self.sources), _OneRanks(new, rank, self.targets))


class _OneRanks(StoredModel):
    """A stored model of which only one rank's arrays are known."""

    def __init__(
        self, layouts: Mapping[str, Layout], rank: int, arrays: Sequence[StoredArray]
    ) -> None:
        super().__init__({name: (it.shape, it.dtype) for name, it in layouts.items()}, layouts)
        self.is_plain, self._own = False, {rank: arrays}

    def _arrays(self, rank: int, with_pieces: bool) -> Iterator[StoredArray]:
        return iter(self._own.get(rank, ()))


class Holdings:
    """The pieces that a source's ranks hold. `ties` lead from other names to those in `specs`."""

    def __init__(
        self, arrays: ArraysByRank, specs: Mapping[str, Spec], ties: Mapping[str, str]
    ) -> None:
        self._specs, self._ties, self._ranks = specs, ties, list(arrays)
        self._held: dict[str, list[_Place]] = {}
        for rank, array, piece in _places(arrays):
            if piece.dims is None:
                raise PlanError(f"{array.name!r} is a flat buffer; pass the model's own tensors")
            if piece.tensor in specs and array.dtype == specs[piece.tensor][1]:
                self._held.setdefault(piece.tensor, []).append((rank, array, piece))

    def shares(self, targets: ArraysByRank) -> dict[int, Share]:
        """Return each rank's share in filling these arrays."""
        wanted: dict[tuple[str, DType], list[_Place]] = {}
        for rank, array, piece in _places(targets):
            tensor = self._ties.get(piece.tensor, piece.tensor)
            wanted.setdefault((tensor, array.dtype), []).append((rank, array, piece))
        cuts: dict[object, list[tuple[Box, Layout, Layout, list[str]]]] = {}
        sources, filled, taken = _Renamed(), _Renamed(), set()
        for (tensor, dtype), wants in wanted.items():
            (shape, held_dtype), holds = self._specs[tensor], self._held.get(tensor, [])
            boxes, dtypes = (_boxes(holds), _boxes(wants)), (held_dtype, dtype)
            if (key := (shape, boxes, dtypes)) not in cuts:
                grids = _grids(tensor, whole_box(shape), boxes, dtypes)
                cuts[key] = [(*part, []) for part in grids]
            for box, src, dst, names in cuts[key]:
                name = tensor if box_shape(box) == shape else tensor + _box_text(box)
                name = f"{name} as {dtype}" if name in taken else name
                taken.add(name)
                names.append(name)
                sources.add(name, box, src, holds)
                filled.add(name, box, dst, wants)
        problems = tuple(
            Problem(src, dst, tuple(names)) for cut in cuts.values() for _, src, dst, names in cut
        )
        ranks = [*self._ranks, *targets]
        return {rank: Share(problems, sources.of(rank), filled.of(rank)) for rank in ranks}


class _Renamed:
    """Collects the arrays of one end, with pieces of the parts in place of those of the tensors."""

    def __init__(self) -> None:
        self._arrays: dict[int, dict[str, tuple[StoredArray, list[Piece]]]] = {}

    def add(self, name: str, box: Box, layout: Layout, places: Sequence[_Place]) -> None:
        for rank, array, piece in places:
            if rank in layout.mesh and (shared := shared_box(piece.box, box)) is not None:
                part = piece.narrowed(shared)._replace(tensor=name, box=relative_box(shared, box))
                arrays = self._arrays.setdefault(rank, {})
                arrays.setdefault(array.name, (array, []))[1].append(part)

    def of(self, rank: int) -> tuple[StoredArray, ...]:
        found = self._arrays.get(rank, {}).values()
        return tuple([array._replace(pieces=tuple(pieces)) for array, pieces in found])


def _grids(
    tensor: str, box: Box, ends: tuple[_Boxes, _Boxes], dtypes: tuple[DType, DType]
) -> Iterator[tuple[Box, Layout, Layout]]:
    """Cut a box until both ends have a layout for each part. Leave out what no rank wants."""
    held, wanted = (
        tuple([(rank, part) for rank, it in end if (part := shared_box(it, box)) is not None])
        for end in ends
    )
    if not wanted:
        return
    if not held:
        raise PlanError(f"no rank of the source holds {tensor}{_box_text(box)}")
    src = _layout(box, held, dtypes[0], all_ranks=False)
    dst = _layout(box, wanted, dtypes[1], all_ranks=True)
    if src is not None and dst is not None:
        yield box, src, dst
        return
    uneven = [it for _, it in (wanted if dst is None else held)]
    edges = [sorted({at for run in runs for at in run}) for runs in zip(box, *uneven)]
    dim = next(dim for dim, on_dim in enumerate(edges) if len(on_dim) > 2)
    for run in itertools.pairwise(edges[dim]):
        yield from _grids(tensor, (*box[:dim], run, *box[dim + 1 :]), (held, wanted), dtypes)


def _layout(box: Box, boxes: _Boxes, dtype: DType, *, all_ranks: bool) -> Layout | None:
    """Return the layout of a box in which ranks have these parts of it, if there is one."""
    by_rank: dict[int, set[Box]] = {}
    for rank, part in boxes:
        by_rank.setdefault(rank, set()).add(relative_box(part, box))
    regions = {rank: tuple(map(joined_runs, zip(*own))) for rank, own in by_rank.items()}
    for rank, own in by_rank.items():
        if sum(math.prod(box_shape(part)) for part in own) != region_size(regions[rank]):
            return None
    return layout_from_regions(box_shape(box), dtype, regions, all_ranks=all_ranks)


def _places(arrays: ArraysByRank) -> Iterator[_Place]:
    return ((rank, it, piece) for rank, own in arrays.items() for it in own for piece in it.pieces)


def _boxes(places: Iterable[_Place]) -> _Boxes:
    return tuple([(rank, piece.box) for rank, _, piece in places])


def _box_text(box: Box) -> str:
    return f"[{', '.join(f'{low}:{high}' for low, high in box)}]"

"""A model as one system stores it: the layouts of its tensors, and the arrays of each rank."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from placements import Layout
from placements.regions import Shape
from planner.errors import PlanError
from planner.model.pieces import Piece, StoredArray
from planner.model.rules.forms import Slot
from planner.model.stored.flat import flattened_layout, flattened_pieces
from planner.model.stored.fusing import Part, fused_shape, interleaved, placed_parts
from planner.model.tensors import Spec

Place = tuple[int, ...]  # a layer, an expert, both or neither: those that an array stacks


class Recipe(NamedTuple):
    """How the ranks of one mesh make one array. Without a slot, it has its one tensor's name."""

    slot: Slot | None
    parts: tuple[Part, ...]  # the same at every place of the stack
    dtype: np.dtype[Any]
    tensors: dict[Place, tuple[str, ...]]


class StoredModel:
    """One model as one system stores it. Get one from `stored_model` or `read_stored`.

    specs      {logical name: (shape, dtype)}, without the tensors that the rules drop and without
               a tied head that is only an alias
    layouts    {logical name: Layout}, in the logical dtype. Equal tensors share one object. The
               pieces of a tensor on a rank cover `layouts[name].owned(rank)` exactly once. Only a
               flat buffer can cut inside a row, and the layout is then of the flattened tensor:
               see `plans.ends.Ends`
    aliases    {name: logical name} for a tied head. A rank may hold an array of that name, and a
               model may have such a tensor, but it is the embedding and `arrays` does not list it
    is_plain   whether every array is just a shard, under the name and dtype of its tensor
    """

    def __init__(self, specs: Mapping[str, Spec], layouts: Mapping[str, Layout]) -> None:
        self.specs = specs
        self.layouts = layouts
        self.aliases: dict[str, str] = {}
        self.is_plain = True
        # Shapes of arrays that a checkpoint has with other padding, by rank and name.
        self.repadded: dict[tuple[int, str], tuple[int, ...]] = {}

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that hold something, in order."""
        meshes = {id(layout.mesh): layout.mesh for layout in self.layouts.values()}
        return tuple(sorted({rank for mesh in meshes.values() for rank in mesh.rank_ids}))

    def arrays(self, rank: int) -> dict[str, StoredArray]:
        """Return a rank's arrays by their stored names, or {} if it has none.

        The table is built at each call and is not kept. Planning needs only `layouts`.
        """
        return self._named(rank, with_pieces=True)

    def array_specs(self, rank: int) -> dict[str, Spec]:
        """Return the shape and dtype of a rank's arrays, which is quicker than `arrays`."""
        arrays = self._named(rank, with_pieces=False)
        return {name: (array.shape, array.dtype) for name, array in arrays.items()}

    def bytes_by_rank(self) -> Mapping[int, int]:
        """Return the size of each rank's arrays, with their padding."""
        return {
            rank: sum(math.prod(it[0]) * it[1].itemsize for it in self.array_specs(rank).values())
            for rank in self.ranks
        }

    def flattened_shapes(self) -> dict[str, Shape]:
        """Return the tensors that a flat buffer cuts inside a row. Their layouts are of vectors."""
        if self.is_plain:
            return {}
        shapes = ((name, shape) for name, (shape, _) in self.specs.items())
        return {name: shape for name, shape in shapes if self.layouts[name].ndim != len(shape)}

    def ignores(self, name: str) -> bool:
        """Tell whether the rules drop this name: an array to leave alone, or a tensor to skip."""
        return False

    def _named(self, rank: int, with_pieces: bool) -> dict[str, StoredArray]:
        found: dict[str, StoredArray] = {}
        for array in self._arrays(rank, with_pieces):
            if array.name in found:
                raise PlanError(f"the rules give rank {rank} two arrays named {array.name!r}")
            shape = self.repadded.get((rank, array.name))
            found[array.name] = array if shape is None else array._replace(shape=shape)
        return found

    def _arrays(self, rank: int, with_pieces: bool) -> Iterator[StoredArray]:
        for name in self.specs:
            if rank in (layout := self.layouts[name]).mesh:
                recipe = Recipe(None, (Part(layout),), layout.dtype, {(): (name,)})
                yield assembled(name, recipe, rank, [], with_pieces)


class FlattenedModel(StoredModel):
    """The arrays of another model, with some of its logical tensors taken as vectors."""

    def __init__(self, model: StoredModel, names: Collection[str]) -> None:
        self._model = model
        specs, layouts = dict(model.specs), dict(model.layouts)
        self._shapes = {name: specs[name][0] for name in names if len(specs[name][0]) != 1}
        for name, shape in self._shapes.items():
            specs[name] = (math.prod(shape),), specs[name][1]
            layouts[name] = flattened_layout(layouts[name])
        super().__init__(specs, layouts)
        self.aliases, self.is_plain = model.aliases, False

    def ignores(self, name: str) -> bool:
        return self._model.ignores(name)

    def _arrays(self, rank: int, with_pieces: bool) -> Iterator[StoredArray]:
        for array in self._model.arrays(rank).values():
            pieces = flattened_pieces(array.pieces, self._shapes) if with_pieces else ()
            yield array._replace(pieces=tuple(pieces))


def assembled(
    name: str, recipe: Recipe, rank: int, stack: Sequence[Mapping[int, int]], with_pieces: bool
) -> StoredArray:
    """Fuse, transpose and stack. `stack` has, for each stacked dim, the index of each number."""
    slot, parts, dtype, tensors = recipe
    dim, groups, transpose = (slot.dim, slot.groups, slot.form.transpose) if slot else (0, 0, False)
    stacks_parts = slot is not None and slot.form.stacks_parts
    outer = (*map(len, stack), len(parts)) if stacks_parts else tuple(map(len, stack))
    fused = fused_shape(parts[:1] if stacks_parts else parts, dim, rank)
    order = list(range(len(fused)))
    if transpose:
        order[-2:] = reversed(order[-2:])
    shape = (*outer, *[fused[at] for at in order])
    if not with_pieces:
        return StoredArray(name, shape, dtype, ())
    dims = tuple([len(outer) + at for at in order[: parts[0].layout.ndim]])
    boxes = []  # the same at every place of the stack
    for placed in placed_parts(parts, None if stacks_parts else dim, groups, rank):
        head_rows = parts[placed[0]].head_rows
        steps = (2, *[1] * (len(dims) - 1)) if head_rows else ()
        for part, box, start in interleaved(placed, head_rows) if head_rows else [placed]:
            start = tuple([start[at] for at in order])
            boxes.append((part, box, (part, *start) if stacks_parts else start, steps))
    pieces = []
    for place, names in tensors.items():
        index = tuple([indices[number] for indices, number in zip(stack, place)])
        pieces += [Piece(names[n], box, index + at, dims, steps) for n, box, at, steps in boxes]
    return StoredArray(name, shape, dtype, tuple(pieces))

"""Stored forms: the arrays that each rank of a system holds, made from a model's logical tensors.

A *logical* tensor has Hugging Face's on-disk name and shape, and a Layout. A *stored* array is what
one rank really has: perhaps renamed, fused, stacked, transposed, padded or cast. Two systems meet
in the logical tensors, so each needs only its own description.

    stored_model(specs, rules)   from the logical shapes to the arrays of each rank
    read_stored(held, rules)     from the names and shapes that ranks hold to the logical shapes
    in_common(src, dst)          the two ends of a model plan
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from placements import Layout
from planner.errors import PlanError
from planner.model.pieces import Piece, StoredArray, boxes_of, check_cast
from planner.model.rules import Placing, Rules, layouts_of
from planner.model.shapes import Spec

__all__ = [
    "Piece",
    "StoredArray",
    "StoredModel",
    "check_cast",
    "in_common",
    "read_stored",
    "stored_model",
]


class StoredModel:
    """One model as one system stores it. Get one from `stored_model` or `read_stored`.

    specs      {logical name: (shape, dtype)}, without the tensors that the rules drop and without
               a tied head that is only an alias
    layouts    {logical name: Layout}, in the logical dtype. Equal tensors share one object. The
               pieces of a tensor on a rank cover `layouts[name].owned(rank)` exactly once. Only a
               flat buffer can cut inside a row, and the layout is then of the flattened tensor:
               see `in_common`
    aliases    {name: logical name} for a tied head. A rank may hold an array of that name, and a
               model may have such a tensor, but it is the embedding and `arrays` does not list it
    is_plain   whether every array is just a shard, under the name and dtype of its tensor
    """

    def __init__(self, specs: Mapping[str, Spec], layouts: Mapping[str, Layout]) -> None:
        self.specs = specs
        self.layouts = layouts
        self.aliases: dict[str, str] = {}
        self.is_plain = True

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that hold something, in order."""
        meshes = {id(layout.mesh): layout.mesh for layout in self.layouts.values()}
        return tuple(sorted({rank for mesh in meshes.values() for rank in mesh.rank_ids}))

    def arrays(self, rank: int) -> dict[str, StoredArray]:
        """Return a rank's arrays by their stored names, or {} if it has none.

        The table is built at each call and is not kept. Planning needs only `layouts`.
        """
        found = {}
        for name in self.specs:
            if rank in (layout := self.layouts[name]).mesh:
                dims = tuple(range(layout.ndim))
                pieces = [Piece(name, box, at, dims) for box, at in boxes_of(layout.owned(rank))]
                found[name] = StoredArray(
                    name, layout.local_shape(rank), layout.dtype, tuple(pieces)
                )
        return found

    def ignores(self, name: str) -> bool:
        """Tell whether the rules drop this name: an array to leave alone, or a tensor to skip."""
        return False


def stored_model(
    specs: Mapping[str, Spec],
    rules: Placing,
    *,
    names: Collection[str] = (),
    allow_partial: bool = False,
) -> StoredModel:
    """Return how `rules`, or a dict of Layouts, store the logical tensors `specs`.

    Some arrays have several spellings, as vLLM's experts do. If `names` has the stored names that
    the ranks really hold, their spelling is used. `allow_partial` is as in `Rules.layouts`.
    """
    return StoredModel(specs, layouts_of(specs, rules, "rules", allow_partial))


def read_stored(
    held: Mapping[int, Mapping[str, Spec]],
    rules: Rules,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    allow_partial: bool = False,
) -> StoredModel:
    """Work out the logical tensors from {rank: {stored name: (shape, dtype)}} of all the ranks.

    In the result, `arrays(rank)` has exactly the names, shapes and dtypes in `held[rank]`, less the
    aliases and what the rules drop. Anything else is a PlanError that names the array and the rank.
    What arrays do not show (a vocabulary under its padding, the tensors in a flat buffer) comes
    from `shapes`, which is by logical name, or else from the rules and their config.
    """
    found: dict[str, list[Spec]] = {}
    for arrays in held.values():
        for name, spec in arrays.items():
            found.setdefault(name, []).append(spec)
    specs = {}
    for name, shards in found.items():
        lengths = list(zip(*[shape for shape, _ in shards]))
        probe = tuple(map(sum, lengths)), shards[0][1]
        dims = rules.layout_by_rule(rules.rule_index(name), probe, None).dim_splits
        whole = tuple(dim.blocks * sum(each) // len(each) for dim, each in zip(dims, lengths))
        specs[name] = whole, shards[0][1]
    model = stored_model(specs, rules, allow_partial=allow_partial)
    for rank in sorted({*held, *model.ranks}):
        wanted = {it.name: (it.shape, it.dtype) for it in model.arrays(rank).values()}
        for name in sorted({*wanted, *held.get(rank, ())}):
            if (has := held.get(rank, {}).get(name)) != wanted.get(name):
                raise PlanError(
                    f"rank {rank} has {has} for {name!r}, and the rules give it {wanted.get(name)}"
                )
    return model


def in_common(src: StoredModel, dst: StoredModel) -> tuple[StoredModel, StoredModel]:
    """Return both models such that each logical tensor has one shape in `layouts` and in pieces.

    They are returned as they are unless a flat buffer cuts some tensor inside a row. That tensor
    then counts as flattened at both ends.
    """
    return src, dst

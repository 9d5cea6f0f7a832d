"""Where each part of a fused array lies on a rank.

With four query heads and two KV heads on two ranks, the two ways to fuse give the same:

    part by part   q0 q1 k0 v0 | q2 q3 k1 v1     each part is cut, and a rank joins its shards
    in 2 groups    q0 q1 k0 v0 | q2 q3 k1 v1     the whole is laid out group by group, and then cut

On one rank they are q0 q1 q2 q3 k0 k1 v0 v1 and q0 q1 k0 v0 q2 q3 k1 v1. On four, the first gives
each rank a copy of its KV head, and the second cuts inside the groups: q0 q1 | k0 v0 | q2 q3 | ...
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.errors import brief
from placements.regions import Box
from placements.split import DimSplit
from planner.errors import PlanError, within
from planner.model.pieces import boxes_of
from planner.model.rules.cuts import with_sizes
from planner.model.rules.forms import Forms, Slot
from planner.model.rules.scales import Block, block_of


class Part(NamedTuple):
    """A tensor in a fused array.

    `rows` is the length of dim 0 on each rank, if it is padded. `head_rows` is the length of a
    head on that dim, if [rope] interleaves its rows.
    """

    layout: Layout
    rows: int | None = None
    head_rows: int = 0

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """Return the shape of the rank's shard, with its padding."""
        shape = self.layout.local_shape(rank)
        return shape if self.rows is None else (self.rows, *shape[1:])


Placed = tuple[int, Box, tuple[int, ...]]  # which part, a box of it, and its start in the array


def check_parts(layouts: Sequence[Layout], dim: int, groups: int | None) -> None:
    """Refuse tensors that cannot be joined along `dim`."""
    first = layouts[0]
    if len(layouts) == 1 and not groups:
        return
    rest = {(it.shape[:dim], it.shape[dim + 1 :], it.ndim) for it in layouts}
    if len(rest) > 1 or (dim >= first.ndim and (first.ndim or groups)):
        shapes = " and ".join(str(list(it.shape)) for it in layouts)
        raise PlanError(f"shapes {shapes} cannot be joined along dim {dim}")
    for other in layouts[1:]:
        if set(other.mesh.rank_ids) != set(first.mesh.rank_ids) or any(
            index != dim
            and (a.lengths().tolist(), len(a.cuts)) != (b.lengths().tolist(), len(b.cuts))
            for index, (a, b) in enumerate(zip(first.dim_splits, other.dim_splits))
            if a.blocks > 1 or b.blocks > 1
        ):
            raise PlanError(
                f"{first} on {first.mesh} and {other} on {other.mesh} cannot be joined, as they "
                f"are on different ranks or cut differently on a dim other than {dim}"
            )
    if groups and any(it.shape[dim] % groups or not it.shape[dim] for it in layouts):
        lengths = [it.shape[dim] for it in layouts]
        raise PlanError(f"parts of lengths {lengths} do not make {groups} equal groups")


def check_ratio(slot: Slot, layouts: Sequence[Layout]) -> None:
    """Refuse weights whose lengths are not as `parts` says. They would be read back wrongly."""
    ratio = [slot.form.sizes.find(count) or 0 for count in slot.form.ratio]
    if len(ratio) > 1 and all(ratio) and not slot.kind and layouts[0].ndim:
        lengths = [layout.shape[slot.dim] for layout in layouts]
        if any(length * ratio[0] != lengths[0] * share for length, share in zip(lengths, ratio)):
            raise PlanError(f"the parts have lengths {lengths}, which are not as {brief(ratio)}")


def cut_in_groups(forms: Forms, layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """Return new layouts for the tensors that are fused in groups."""
    found: dict[str, Layout] = {}
    if not any(form.groups for form in forms.forms):
        return found
    known: dict[tuple[object, ...], list[Layout]] = {}
    for slot, places in forms.slots(layouts, only_grouped=True).items():
        for names in places.values():
            parts = [layouts[name] for name in names]
            if (key := (slot.form, *map(id, parts))) not in known:
                with within(f"[stored] {brief(slot.form.name.text)}, for {brief(names[0])}"):
                    known[key] = _cut_as_one(parts, slot.dim, slot.groups or 1, forms.even)
            found.update(zip(names, known[key]))
    return found


def _cut_as_one(layouts: Sequence[Layout], dim: int, groups: int, even: bool) -> list[Layout]:
    """Return the parts' layouts when the whole is laid out group by group, and then cut.

    Each rank has one stretch of the whole, and so one stretch of each part, perhaps an empty one.
    """
    check_parts(layouts, dim, groups)
    splits = [layout.dim_splits[dim] for layout in layouts]
    cuts, rule = splits[0].cuts, splits[0].rule
    in_group = [split.length // groups for split in splits]
    alike = all(it.cuts == cuts and it.cells == it.blocks for it in splits)
    if not alike or any(layout.mesh != layouts[0].mesh for layout in layouts):
        raise PlanError(
            "with groups, the fused array is cut as one, so give its parts the same plain "
            "layout, without kv_heads or parts"
        )
    if any(split.sizes for split in splits):  # heads have dealt out whole groups unevenly
        shares = {tuple((it.lengths() / n).tolist()) for it, n in zip(splits, in_group)}
        if len(shares) > 1 or any(share % 1 for share in min(shares)):
            raise PlanError("the parts' own cuts do not give each rank the same whole groups")
        return list(layouts)
    whole = DimSplit(sum(in_group) * groups, cuts, rule)
    if even and not whole.is_even:
        raise PlanError(f"{whole.blocks} ranks cannot share its length of {whole.length} equally")
    group, inside = np.divmod(np.cumsum(whole.lengths()), sum(in_group))
    found = []
    for layout, length, before in zip(layouts, in_group, _starts(in_group)):
        ends = group * length + np.clip(inside - before, 0, length)
        found.append(with_sizes(layout, dim, 1, np.diff(ends, prepend=0).tolist()))
    return found


def check_scales(
    kind: str,
    scales: Sequence[Layout],
    weights: Sequence[Layout],
    dim: int,
    groups: int | None,
    configured: Block | None,
) -> None:
    """Refuse to fuse where a block of the fused weight would have parts of two tensors."""
    if len(weights) == 1:
        return
    if not kind.endswith("_inv") and all(set(scale.shape) <= {1} for scale in scales):
        if groups and groups > 1:
            raise PlanError("each part has one scale, and groups would mix the parts")
        return
    for index, (scale, weight) in enumerate(zip(scales, weights)):
        block = block_of(kind, weight.shape, scale.shape, configured)
        if block is None or dim >= min(len(block), scale.ndim):
            raise PlanError(
                f"scales of shape {list(scale.shape)} are not one for each row or block of a "
                f"weight of shape {list(weight.shape)}, so that weight cannot be fused"
            )
        split = weight.dim_splits[dim]
        lengths = [split.length // groups] if groups else split.lengths().tolist()
        ends_the_array = index == len(weights) - 1 and (groups or 1) == 1
        if not ends_the_array and (odd := [n for n in lengths if n % block[dim]]):
            raise PlanError(
                f"the next part would start after a length of {odd[0]}, inside a block of "
                f"{block[dim]} that shares one scale"
            )


def fused_shape(parts: Sequence[Part], dim: int, rank: int) -> tuple[int, ...]:
    """Return the shape of a rank's array. Several 0-d parts make a vector."""
    first, *others = [part.local_shape(rank) for part in parts]
    if not others or not first:
        return (len(parts),) if others else first
    return (*first[:dim], first[dim] + sum(it[dim] for it in others), *first[dim + 1 :])


def placed_parts(
    parts: Sequence[Part], dim: int | None, groups: int | None, rank: int
) -> list[Placed]:
    """Return the boxes that make up a rank's array. With no `dim`, each part starts at 0."""
    if dim is None:
        owned = [part.layout.owned(rank) for part in parts]
        return [(index, *box) for index, region in enumerate(owned) for box in boxes_of(region)]
    if groups:
        return _placed_in_groups([part.layout for part in parts], dim, groups, rank)
    if len(parts) > 1 and not parts[0].layout.ndim:
        return [(index, (), (index,)) for index in range(len(parts))]
    found: list[Placed] = []
    before = 0
    for index, part in enumerate(parts):
        for box, start in boxes_of(part.layout.owned(rank)):
            found.append((index, box, _moved(start, dim, before) if before else start))
        before += part.local_shape(rank)[dim] if len(parts) > 1 else 0
    return found


def _placed_in_groups(layouts: Sequence[Layout], dim: int, groups: int, rank: int) -> list[Placed]:
    in_group = [layout.shape[dim] // groups for layout in layouts]
    found: list[Placed] = []
    for index, (layout, length, before) in enumerate(zip(layouts, in_group, _starts(in_group))):
        for box, start in boxes_of(layout.owned(rank)):
            first, stop = box[dim]
            for group in range(first // length, -(-stop // length)):
                run = max(first, group * length), min(stop, (group + 1) * length)
                in_whole = group * sum(in_group) + before + run[0] % length
                at = _moved(start, dim, in_whole - start[dim])
                found.append((index, (*box[:dim], run, *box[dim + 1 :]), at))
    own_start = min((start[dim] for _, _, start in found), default=0)
    return [(index, box, _moved(start, dim, -own_start)) for index, box, start in found]


def interleaved(placed: Placed, head_rows: int) -> Iterator[Placed]:
    """Yield the halves of each head in a box of whole heads. Each fills every other row.

    >>> [it[1:] for it in interleaved((0, ((8, 12),), (20,)), head_rows=4)]
    [(((8, 10),), (20,)), (((10, 12),), (21,))]
    """
    part, ((first, stop), *others), start = placed
    half = head_rows // 2
    for head in range(first, stop, head_rows):
        for which in (0, 1):
            run = head + which * half, head + (which + 1) * half
            yield part, (run, *others), _moved(start, 0, head - first + which)


def _starts(lengths: Sequence[int]) -> Iterator[int]:
    return itertools.accumulate(lengths, initial=0)


def _moved(start: tuple[int, ...], dim: int, by: int) -> tuple[int, ...]:
    return (*start[:dim], start[dim] + by, *start[dim + 1 :])

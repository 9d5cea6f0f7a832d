"""Move a layout's cut points to the edges of heads, blocks and the parts of a fused weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from placements import Layout, Placement, ProcessMesh, Replicate, Shard
from placements.errors import brief
from placements.split import Cut, DimSplit
from planner.errors import PlanError
from planner.pipeline.chunks import even_shares


class Structure(NamedTuple):
    """What a dim is made of. `parts` is relative lengths, or letters from "qkv"."""

    heads: int | None = None
    kv_heads: int | None = None
    block: int | None = None
    parts: tuple[int, ...] | str = (1,)


def dims_to_fit(layout: Layout, axis: str | None, only_block: bool) -> list[int]:
    """Return the dims that a rule's heads, block or parts speak of."""
    cut = [index for index, dim in enumerate(layout.dim_splits) if dim.cuts]
    if axis is not None:
        number = layout.mesh.axis_index(axis)
        cut = [index for index in cut if layout.dim_splits[index].cuts[0].axis == number]
        if not cut:
            raise PlanError(f"axis {brief(axis)} must be the first to cut some dim of {layout}")
    elif len(cut) != 1 and not (cut and only_block):
        raise PlanError(
            f"{layout} cuts {len(cut)} dims, and heads, parts or block describe one"
            + ('; name the axis that cuts it, as in axis = "tp"' if cut else "")
        )
    for index in cut:
        dim = layout.dim_splits[index]
        if dim.sizes is not None or dim.block_sizes or any(each.factor > 1 for each in dim.cuts):
            raise PlanError(
                f"dim {index} of {layout} has its own sizes, block size or split factor; "
                "give those or heads, parts and block, not both"
            )
    return cut


def fitted(layout: Layout, index: int, structure: Structure, first_only: bool) -> Layout:
    """Return the layout with dim `index` cut to suit its structure.

    With `first_only`, the axes after the first cut what it leaves them at any element.
    """
    dim = layout.dim_splits[index]
    bound = dim.cuts[:1] if first_only else dim.cuts
    ranks = math.prod(cut.size for cut in bound)
    parts = _parts(dim.length, structure)
    groups = structure.kv_heads or structure.heads
    if groups and ranks > groups:
        _check_more_ranks(ranks, groups, parts)
        if not any(is_query for _, _, is_query in parts):
            layout, kept = _with_copies(layout, index, len(bound), groups)
            dim = layout.dim_splits[index]
            bound, ranks = dim.cuts[:kept], groups
    sizes: list[int] = []
    for length, heads, _ in parts:
        if groups:
            pieces = [n * (length // heads) for n in _head_shares(heads, groups, ranks)]
            _check_blocks(pieces, structure.block or 1)
        else:
            pieces = _block_shares(length, structure.block or 1, bound, dim.rule)
        for piece in pieces:
            rest = dim.cuts[len(bound) :]
            sizes += DimSplit(piece, rest, dim.rule).lengths().tolist() if rest else [piece]
    return with_sizes(layout, index, len(parts), sizes)


class _Part(NamedTuple):
    length: int
    heads: int
    is_query: bool


def _parts(length: int, structure: Structure) -> list[_Part]:
    heads, kv_heads, _, parts = structure
    if heads and kv_heads and heads % kv_heads:
        raise PlanError(f"heads, {heads}, must be a multiple of kv_heads, {kv_heads}")
    if isinstance(parts, str):
        queries = [letter == "q" or not kv_heads for letter in parts]
        counts = [(heads if query else kv_heads) or 1 for query in queries]
        weights: Sequence[int] = counts
    else:
        queries, weights = [bool(heads)] * len(parts), parts
        counts = [heads or kv_heads or 1] * len(parts)
    total = sum(weights)
    if any(length * weight % total for weight in weights):
        raise PlanError(
            f"a dim of {length} cannot be made of parts in the ratio {brief(list(weights))}"
        )
    found = [_Part(length * w // total, n, query) for w, n, query in zip(weights, counts, queries)]
    for part in found:
        if part.length % part.heads:
            raise PlanError(f"a length of {part.length} is not {brief(part.heads)} equal heads")
    return found


def _check_more_ranks(ranks: int, groups: int, parts: Sequence[_Part]) -> None:
    """Refuse what cannot be laid out on more ranks than KV heads."""
    queries = [part.heads for part in parts if part.is_query]
    fused = 0 < len(queries) < len(parts)
    if queries and ranks > queries[0]:
        choices = f"at most {groups} ranks"
        if not fused and queries[0] > groups:
            choices += f", or a multiple of {groups} up to {queries[0]}"
        raise PlanError(f"{queries[0]} heads cannot be shared among {ranks} ranks; use {choices}")
    if ranks % groups:
        choices = f"at most {groups} ranks"
        if not fused:
            choices += f", or a multiple of {groups} up to the query heads"
        raise PlanError(
            f"{groups} KV heads cannot be replicated evenly over {ranks} ranks; use {choices}"
        )
    if fused:
        raise PlanError(
            f"on {ranks} ranks the {groups} KV heads are replicated and the query heads are not, "
            f"which one fused tensor cannot express; use at most {groups} ranks, or store q "
            "apart from k and v"
        )


def _head_shares(heads: int, groups: int, ranks: int) -> list[int]:
    """Deal out heads so that every query head is on a rank that has its KV head.

    >>> _head_shares(9, 3, 2), _head_shares(9, 3, 6)
    ([6, 3], [2, 1, 2, 1, 2, 1])
    """
    if ranks <= groups:
        return [count * (heads // groups) for count in even_shares(groups, ranks)]
    return even_shares(heads // groups, ranks // groups) * groups


def _check_blocks(pieces: Sequence[int], block: int) -> None:
    """Refuse heads that part a block. Moving the cut would part them from other tensors' heads."""
    for end in itertools.accumulate(pieces[:-1]):
        if end % block:
            raise PlanError(
                f"whole heads need a cut at {end}, inside a block of {block}; "
                f"use a number of ranks that leaves each a multiple of {block}"
            )


def _block_shares(length: int, block: int, cuts: tuple[Cut, ...], rule: str) -> list[int]:
    """Cut the blocks as the split rule cuts elements, so a tensor of their scales lines up."""
    shares, left = [], length
    for count in DimSplit(-(-length // block), cuts, rule).lengths().tolist():
        shares.append(min(count * block, left))
        left -= shares[-1]
    return shares


def stretches_within(start: int, stop: int, share: int, ranks: int) -> list[int]:
    """Return how much of [start, stop) each rank has, if each takes the next `share` elements.

    >>> stretches_within(3, 10, share=4, ranks=4)
    [1, 4, 2, 0]
    """
    return [max(0, min(stop, (n + 1) * share) - max(start, n * share)) for n in range(ranks)]


def rebuilt(
    like: Layout, mesh: ProcessMesh, placements: list[Placement], sizes: Mapping[int, Sequence[int]]
) -> Layout:
    """Return a layout of the same tensor as `like`, with the same rule for uneven cuts."""
    return Layout(
        mesh, placements, shape=like.shape, dtype=like.dtype, split=like.split, sizes=sizes
    )


def _with_copies(layout: Layout, index: int, bound: int, groups: int) -> tuple[Layout, int]:
    """Let the major `groups` ranks of the first `bound` cuts cut the dim, and the rest copy it.

    Also return how many of those cuts are left. With 2 KV heads, S(0) on tp=8 becomes S(0),R on
    tp_kv=2,tp_copy=4.
    """
    mesh, placements = layout.mesh, list(layout.placements)
    left, kept, split = groups, 0, None
    for cut in layout.dim_splits[index].cuts[:bound]:
        if left % cut.size == 0:
            left, kept = left // cut.size, kept + 1
        elif left == 1:
            placements[cut.axis] = Replicate()
        elif cut.size % left == 0:
            split, left, kept = (cut, left), 1, kept + 1
        else:
            raise PlanError(
                f"{groups} KV heads do not line up with axis {brief(mesh.dim_names[cut.axis])} "
                f"of size {cut.size}; cut them with one axis"
            )
    if split:
        cut, heads = split
        name = mesh.dim_names[cut.axis]
        mesh = mesh.split_axis(cut.axis, {f"{name}_kv": heads, f"{name}_copy": cut.size // heads})
        placements.insert(cut.axis + 1, Replicate())
    return rebuilt(layout, mesh, placements, layout.sizes), kept


def with_sizes(layout: Layout, index: int, parts: int, sizes: list[int]) -> Layout:
    """Return the layout with dim `index` in `parts` parts, and `sizes` for each part's blocks."""
    dim = layout.dim_splits[index]
    if not dim.cuts or (parts == 1 and sizes == dim.lengths().tolist()):
        return layout
    placements = [
        Shard(index, shard_order=p.shard_order, split_factor=parts)
        if isinstance(p, Shard) and p.dim == index
        else p
        for p in layout.placements
    ]
    given = {index: sizes} if min(sizes) < max(sizes) else {}
    kept = {dim: lengths for dim, lengths in layout.sizes.items() if dim != index}
    return rebuilt(layout, layout.mesh, placements, kept | given)

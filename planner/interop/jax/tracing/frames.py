"""Which dims get a frame, and how an op works on arrays that are in one.

`u[2:] - u[:-2]` of 64 rows has 62, which 8 ranks cannot cut evenly. So it is kept in a frame of 64
rows. Most ops can treat the spare rows as any others, and a sum first sets them to zero.

To know where that pays, the function is traced twice. The first time tells how many ranks the
pinned layouts bring to each dim, if slices and windows are taken to hand them on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from placements.regions import Shape
from planner.extras import load
from planner.graph.cuts import ranks_along
from planner.graph.description import Graph, Value
from planner.graph.structure import DimPair, reach
from planner.interop.jax import jaxprs
from planner.interop.jax.halos.blocks import mask_along
from planner.interop.jax.halos.patchwork import margin, shifted
from planner.interop.jax.rules.calls import Call, Shards, identity, is_a
from planner.ops.factors import OpFactors

MOST_SPARE = 0.25  # the share of a frame that may hold nothing


class Survey:
    """What the first trace found. `uses` has the operands and results of each primitive in turn."""

    def __init__(self, graph: Graph, uses: Sequence[Sequence[Value]], links: list[DimPair]) -> None:
        sizes, (_, reached) = graph.mesh.shape, reach(graph, links)
        of_value = [tuple(ranks_along(axes, sizes) for axes in dims) for dims in reached]
        self.ranks = [[of_value[value.index] for value in values] for values in uses]
        ends = [end for link in links for end in (link[:2], link[2:])]
        self._slid = {(value.shape[dim], of_value[value.index][dim]) for value, dim in ends}
        self.has_halos = any(ranks > 1 for _, ranks in self._slid)

    def frame(self, length: int, ranks: int) -> int:
        """Return the length in which to keep a dim that some ranks may cut."""
        return frame_of(length, ranks) if (length, ranks) in self._slid else length


def frame_of(length: int, unit: int) -> int:
    """Round a length up to a multiple, unless that adds too much."""
    frame = -(-length // unit) * unit
    return frame if frame - length <= MOST_SPARE * frame else length


def in_frames(call: Call, op: OpFactors, ranks: Sequence[Shape], survey: Survey) -> OpFactors:
    """Return an op with each factor as long as its frame, where the op can work on that."""
    factors = list(op.factors)
    barred: set[int] = set()  # the factors that share a dim, or are of random keys
    can_mask = call.primitive.name in jaxprs.MATMULS or call.primitive.name.startswith("reduce_")
    has_keys = call.primitive.name != "random_bits" and (
        call.primitive.name.startswith("random_") or any(is_a(it, "extended") for it in call.dtypes)
    )
    for at, (dims, own) in enumerate(zip(op.operands + op.results, ranks)):
        for dim, count in zip(dims, own):
            if len(dim) != 1 or has_keys or (call.primitive.name == "random_bits" and not at):
                barred.update(dim)
                continue
            factor = op.factors[dim[0]]
            if not (factor.whole or factor.positional) and (can_mask or not factor.reduced):
                factors[dim[0]] = factor._replace(length=survey.frame(factor.length, count))
    kept = [op.factors[at] if at in barred else own for at, own in enumerate(factors)]
    return dataclasses.replace(op, factors=tuple(kept))


def masking(
    run: Callable[[Shards], Any], op: OpFactors, framed: OpFactors
) -> Callable[[Shards], Any]:
    """Return `run`, after giving the spare rows of each reduced dim a value that does not count."""
    spare = [
        (slot, dim, op.factors[at], framed.factors[at].length)
        for slot, dims in enumerate(op.operands)
        for dim, own in enumerate(dims)
        for at in own
        if op.factors[at].reduced and op.factors[at] != framed.factors[at]
    ]

    def run_masked(shards: Shards) -> Any:
        lax, arrays = load("jax.lax"), list(shards.arrays)
        for slot, dim, factor, frame in spare:
            array, axes = arrays[slot], shards.strategy.operands[slot].dims[dim]
            first = shards.rank.index(axes) * array.shape[dim]
            inside = shifted(range(factor.length), margin(factor.length, frame))
            other = lax.broadcast(identity(factor.reduced or "", array.dtype), array.shape)
            arrays[slot] = lax.select(mask_along(array.shape, dim, first, inside), array, other)
        return run(shards._replace(arrays=arrays))

    return run_masked if spare else run

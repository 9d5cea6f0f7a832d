"""The gradient of a max or min pooling, along dims that may be cut.

Each window's gradient goes to the element that won in it. With windows of 3 and a stride of 2:

    rank 0 holds   0 1 2 3        rank 1 holds   4 5 6 7
    its windows    0 1 2, 2 3 4   its windows    4 5 6, 6 7 -

So rank 0 fetches element 4, and sends back the gradient that falls on it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Shape
from planner.extras import load
from planner.graph.cuts import Axes, ranks_along
from planner.graph.strategies import Send, Strategy
from planner.interop.jax import jaxprs
from planner.interop.jax.rules.calls import Call, Rule, Shards, identity
from planner.interop.jax.rules.windows import pooling_slides
from planner.ops import families
from planner.ops.factors import Linear, OpFactors


class Halo(NamedTuple):
    """How many elements a rank's windows reach before its shard and after it, along a dim."""

    dim: int
    before: int
    after: int


def _halos(call: Call) -> Iterator[Halo]:
    """Yield a Halo for each dim in which equal shares of the windows begin in equal shards."""
    counts, lengths = call.shapes
    for dim, _, stride, width, before, *_ in pooling_slides(call):
        if counts[dim] * stride == lengths[dim] > 0 and 0 <= before < width:
            yield Halo(dim, before, max(width - stride - before, 0))


def _describe(call: Call) -> OpFactors:
    made, halos = families.FactorList(), {halo.dim: halo for halo in _halos(call)}
    slid = {slide.dim for slide in pooling_slides(call)}
    pooled, image = [], []
    for dim, (count, length) in enumerate(zip(*call.shapes)):
        if dim in halos:
            # A shard must be as long as a halo, so that only neighbours send to each other.
            stride, longest = length // count, max(halos[dim].before, halos[dim].after)
            enough = (n for n in range(1, count) if not count % n and n * stride >= longest)
            least = next(enough, count)
            shards = made.new(count // least, positional=True)
            pooled.append(shards + made.whole(least))
            image.append(shards + made.whole(least * stride))
        else:
            pooled.append(made.new(count, whole=dim in slid))
            image.append(made.whole(length) if dim in slid else pooled[-1])
    return made.op([pooled, image], [image], [Linear((0,))])


@dataclass(frozen=True)
class HalosBothWays:
    """What a rank sends: each halo of the image, and then the gradient of that halo."""

    halos: tuple[Halo, ...]
    shape: Shape
    dtype: np.dtype[Any]
    sizes: tuple[int, ...]  # of the mesh

    @classmethod
    def of(cls, call: Call, axis_names: Sequence[Any], sizes: Sequence[int]) -> HalosBothWays:
        """Read them from a call."""
        dtype = jaxprs.stand_in_dtype(call.dtypes[1])
        return cls(tuple(_halos(call)), call.shapes[1], dtype, tuple(sizes))

    def __call__(self, way: Strategy) -> Iterator[Send]:
        cut = way.results[0]
        held = list(cut.local_shape(self.shape, self.sizes))
        for dim, before, after in self.halos:
            if axes := cut.dims[dim]:
                for rows in filter(None, (before, after)):
                    shape = (*held[:dim], rows, *held[dim + 1 :])
                    yield Send("permute", axes, shape, self.dtype, times=2)
                held[dim] += before + after


def _from_neighbour(shards: Shards, rows: Any, axes: Axes, side: int, fill: Any) -> Any:
    """Return the rows of the rank before (`side` is -1) or after (1), or `fill` where none is."""
    if not rows.size:
        return rows
    count = ranks_along(axes, shards.rank.sizes)
    pairs = [(at + side, at) for at in range(count) if 0 <= at + side < count]
    is_at_end = shards.rank.index(axes) == (0 if side < 0 else count - 1)
    return load("jax.numpy").where(is_at_end, fill, shards.rank.send(rows, axes, pairs))


def _run(shards: Shards) -> Any:
    jnp, lax, (gradient, image) = load("jax.numpy"), load("jax.lax"), shards.arrays
    params, cuts = shards.call.params, shards.strategy.results[0].dims
    halos = [halo for halo in _halos(shards.call) if cuts[halo.dim]]
    loser = identity("max" if params["select_prim"] is lax.ge_p else "min", image.dtype)
    padding = list(params["padding"])
    for dim, before, after in halos:
        length, padding[dim] = image.shape[dim], (0, 0)
        last = lax.slice_in_dim(image, length - before, length, axis=dim)
        first = lax.slice_in_dim(image, 0, after, axis=dim)
        above = _from_neighbour(shards, last, cuts[dim], -1, loser)
        below = _from_neighbour(shards, first, cuts[dim], 1, loser)
        image = lax.concatenate([above, image, below], dim)
    made, zero = shards.bind(gradient, image, padding=tuple(padding)), jnp.zeros((), image.dtype)
    for dim, before, after in reversed(halos):
        above, made, below = jnp.split(made, [before, made.shape[dim] - after], dim)
        for rows, side in ((below, -1), (above, 1)):
            if rows.size:
                rest, amounts = made.shape[dim] - rows.shape[dim], [(0, 0)] * made.ndim
                amounts[dim] = (0, rest) if side < 0 else (rest, 0)
                made += jnp.pad(_from_neighbour(shards, rows, cuts[dim], side, zero), amounts)
    return made


RULES = {"select_and_scatter_add": Rule(_describe, _run, HalosBothWays.of)}

"""Read and write blocks of a rank's shard, which may lie partly or wholly on other ranks.

`starts` has a block's first index in some dims, counted from the shard's own first. It may be
negative or past the end. In the other dims a block is as long as the shard.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from planner.extras import load

Starts = Mapping[int, Any]


def _nearest(shard: Any, starts: Starts, shape: Sequence[int]) -> tuple[list[Any], Any]:
    """Return the part of a shard that is nearest to a block and no larger, and where it begins."""
    jnp, sizes = load("jax.numpy"), list(map(min, shape, shard.shape))
    at = [jnp.clip(starts.get(d, 0), 0, shard.shape[d] - sizes[d]) for d in range(shard.ndim)]
    at = [own.astype("int32") for own in at]
    return at, load("jax.lax").dynamic_slice(shard, at, sizes, allow_negative_indices=False)


def _with_margins(
    rows: Any, at: list[Any], starts: Starts, shape: Sequence[int]
) -> tuple[Any, list[Any]]:
    """Put as many zeros around some rows as a block can overhang, and find the block in them."""
    margins = [length if dim in starts else 0 for dim, length in enumerate(shape)]
    places = [starts[d] - at[d] + margins[d] if d in starts else at[d] for d in range(rows.ndim)]
    return load("jax.numpy").pad(rows, [(n, n) for n in margins]), places


def read(shard: Any, starts: Starts, shape: Sequence[int]) -> Any:
    """Return a block, with zeros where it lies outside the shard."""
    at, rows = _nearest(shard, starts, shape)
    padded, places = _with_margins(rows, at, starts, shape)
    return load("jax.lax").dynamic_slice(padded, places, shape, allow_negative_indices=False)


def written(shard: Any, starts: Starts, block: Any) -> Any:
    """Return a shard with its part of a block written into it."""
    lax = load("jax.lax")
    at, old = _nearest(shard, starts, block.shape)
    if all(block.shape[dim] == 1 for dim in starts):  # one row is all here or all elsewhere
        is_here = functools.reduce(lax.bitwise_and, [at[dim] == starts[dim] for dim in starts])
        new = lax.select(is_here, block, old)
        return lax.dynamic_update_slice(shard, new, at, allow_negative_indices=False)
    padded, places = _with_margins(old, at, starts, block.shape)
    padded = lax.dynamic_update_slice(padded, block, places, allow_negative_indices=False)
    first = [(n - own) // 2 for n, own in zip(padded.shape, old.shape)]
    new = lax.slice(padded, first, [start + own for start, own in zip(first, old.shape)])
    return lax.dynamic_update_slice(shard, new, at, allow_negative_indices=False)


def mask_along(shape: Sequence[int], dim: int, first: Any, inside: range) -> Any:
    """Return an array that is true where the indices of a dim, from `first`, are in a range."""
    lax = load("jax.lax")
    indices = lax.iota("int32", shape[dim]) + first
    return lax.broadcast_in_dim((indices >= inside.start) & (indices < inside.stop), shape, [dim])


class Edge(NamedTuple):
    """A dim in which a layer covers only `inside`, of `every`. The shard begins at `first`."""

    dim: int
    first: Any
    inside: range
    every: range

    def outside(self) -> list[Edge]:
        """Return the rows before the layer and those after it, if there are any."""
        ends = range(self.every.start, self.inside.start), range(self.inside.stop, self.every.stop)
        return [self._replace(inside=rows) for rows in ends if rows]


def painted(below: Any, layer: Any, edges: Sequence[Edge], is_below_constant: bool) -> Any:
    """Return a shard with a layer on top. `is_below_constant` says that it was one number.

    Choosing between the two at every element is the last resort. A thin layer is written as a
    block. One that leaves only a thin border, as in `u.at[1:-1].set(v)`, gets that written back.
    """

    def is_thin(edge: Edge) -> bool:
        return bool(2 * len(edge.inside) <= layer.shape[edge.dim])

    if not edges:
        return layer
    if thin := [edge for edge in edges if is_thin(edge)]:
        starts = {edge.dim: edge.inside.start - edge.first for edge in thin}
        lengths = {edge.dim: len(edge.inside) for edge in thin}
        shape = [lengths.get(dim, length) for dim, length in enumerate(layer.shape)]
        old, new = (read(array, starts, shape) for array in (below, layer))
        rest = [edge for edge in edges if not is_thin(edge)]
        return written(below, starts, painted(old, new, rest, is_below_constant))
    border = [side for edge in edges for side in edge.outside()]
    if not is_below_constant and all(map(is_thin, border)):
        for side in border:
            layer = painted(layer, below, [side], False)
        return layer
    lax = load("jax.lax")
    masks = [mask_along(layer.shape, edge.dim, edge.first, edge.inside) for edge in edges]
    return lax.select(functools.reduce(lax.bitwise_and, masks), layer, below)

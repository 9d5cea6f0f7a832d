"""Rules for reading and writing a block at a place that is known only when the step runs.

The array may stay cut along any dim, as a cache of keys is by sequence. Each rank reads or writes
the rows of the block that it holds. What is read is then a Partial sum, with zeros for the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from planner.extras import load
from planner.interop.jax.halos.assembly import mask_along
from planner.interop.jax.rules.calls import Call, Rule, Shards, is_a
from planner.ops import families
from planner.ops.factors import Linear, OpFactors


def block(call: Call) -> OpFactors:
    """Describe `dynamic_slice` or `dynamic_update_slice`."""
    writes, made = call.primitive.name == "dynamic_update_slice", families.FactorList()
    is_keys = is_a(call.dtypes[0], "extended")  # those cannot be added up, or padded
    array, rows = [], []
    for length, own in zip(call.shapes[0], call.shapes[1] if writes else call.result_shapes[0]):
        if own == length:
            array.append(made.new(length))
        else:
            reduced = None if writes else "sum"
            array.append(made.new(length, reduced, whole=is_keys or not own, positional=True))
        rows.append(array[-1] if own == length else made.whole(own))
    operands = [array, rows] if writes else [array]
    starts: list[Any] = [[]] * len(array)
    linear = [Linear(tuple(range(len(operands))))]
    return made.op(operands + starts, [array if writes else rows], linear)


def _places(shards: Shards, block: tuple[int, ...]) -> Iterator[tuple[int, Any, int, Any]]:
    """Yield each cut dim that a block is part of, and the start and length of the nearest rows of
    this rank's shard. Last comes the index in the block of the first of those rows.

    A block of 2 rows at 3, where rank 1 holds rows 4 to 7, gives start 0, length 2 and index 1.
    """
    jnp, whole, shard = load("jax.numpy"), shards.call.shapes[0], shards.arrays[0]
    starts = shards.arrays[len(shards.arrays) - len(whole) :]
    for dim, axes in enumerate(shards.strategy.operands[0].dims):
        if axes and block[dim] != whole[dim]:
            start = starts[dim].astype("int32") if starts[dim].dtype.itemsize < 4 else starts[dim]
            start = jnp.clip(start, 0, whole[dim] - block[dim]).astype("int32")  # as JAX does
            start -= shards.rank.index(axes) * shard.shape[dim]
            length = min(block[dim], shard.shape[dim])
            nearest = jnp.clip(start, 0, shard.shape[dim] - length)
            yield dim, nearest, length, nearest - start


def _rows_from(array: Any, dim: int, first: Any, length: int) -> Any:
    """Return `length` rows of an array from `first`. Those that lie outside it are anything."""
    if length == array.shape[dim] == 1:
        return array
    lax, jnp = load("jax.lax"), load("jax.numpy")
    widths = [(length * (at == dim),) * 2 for at in range(array.ndim)]
    start = jnp.maximum(first + length, 0)
    return lax.dynamic_slice_in_dim(jnp.pad(array, widths), start, length, dim)


def run_read(shards: Shards) -> Any:
    """Run `dynamic_slice` on one rank."""
    jnp, wanted = load("jax.numpy"), shards.call.result_shapes[0]
    shard, *starts = shards.arrays
    sizes, places = list(shards.result_shape), list(_places(shards, wanted))
    for dim, start, length, _ in places:
        starts[dim], sizes[dim] = start, length
    rows = shards.bind(shard, *_of_one_dtype(starts), slice_sizes=tuple(sizes))
    for dim, _, length, index in places:
        rows = _rows_from(rows, dim, -index, wanted[dim])
        is_own = mask_along(rows.shape, dim, -index, range(length))
        rows = jnp.where(is_own, rows, jnp.zeros_like(rows))
    return rows


def _run_write(shards: Shards) -> Any:
    lax = load("jax.lax")
    shard, rows, *starts = shards.arrays
    masks = []
    for dim, start, length, index in _places(shards, shards.call.shapes[1]):
        starts[dim] = start
        masks.append((dim, index, range(rows.shape[dim])))
        rows = _rows_from(rows, dim, index, length)
    starts = _of_one_dtype(starts)
    if masks:
        old = lax.dynamic_slice_p.bind(shard, *starts, slice_sizes=rows.shape)
        for mask in masks:
            rows = lax.select(mask_along(rows.shape, *mask), rows, old)
    return shards.bind(shard, rows, *starts)


def _of_one_dtype(starts: list[Any]) -> list[Any]:
    """JAX wants that of starts. One that is too large for an int32 is clipped either way."""
    jnp = load("jax.numpy")
    if len({start.dtype for start in starts}) < 2:
        return starts
    wide = [it.astype("int32") if it.dtype.itemsize < 4 else it for it in starts]
    return [jnp.clip(start, 0, 2**31 - 1).astype("int32") for start in wide]


RULES = {"dynamic_slice": Rule(block, run_read), "dynamic_update_slice": Rule(block, _run_write)}

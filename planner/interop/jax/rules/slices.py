"""Rules for reading and writing a block at a place that is known only when the step runs.

The array may stay cut along any dim, as a cache of keys is by sequence. Each rank reads or writes
the rows of the block that it holds. What is read is then a Partial sum, with zeros for the others.
"""

from __future__ import annotations

from typing import Any

from placements.regions import Shape
from planner.extras import load
from planner.interop.jax.halos import blocks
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


def _starts(shards: Shards, wanted: Shape) -> dict[int, Any] | None:
    """Return where a block begins in this rank's shard, or None if the shard has all of it."""
    jnp, whole, shard = load("jax.numpy"), shards.call.shapes[0], shards.arrays[0]
    cuts, given = shards.strategy.operands[0].dims, shards.arrays[len(shards.arrays) - len(whole) :]
    partial = [dim for dim, length in enumerate(whole) if wanted[dim] != length]
    if not any(cuts[dim] for dim in partial):
        return None
    found = {}
    for dim in partial:
        start = given[dim].astype("int32") if given[dim].dtype.itemsize < 4 else given[dim]
        start = jnp.clip(start, 0, whole[dim] - wanted[dim]).astype("int32")  # as JAX does
        found[dim] = start - shards.rank.index(cuts[dim]) * shard.shape[dim]
    return found


def run_read(shards: Shards) -> Any:
    """Run `dynamic_slice` on one rank."""
    if (starts := _starts(shards, shards.call.result_shapes[0])) is None:
        return shards.bind(slice_sizes=shards.result_shape)
    return blocks.read(shards.arrays[0], starts, shards.result_shape)


def _run_write(shards: Shards) -> Any:
    if (starts := _starts(shards, shards.call.shapes[1])) is None:
        return shards.bind()
    return blocks.written(shards.arrays[0], starts, shards.arrays[1])


RULES = {"dynamic_slice": Rule(block, run_read), "dynamic_update_slice": Rule(block, _run_write)}

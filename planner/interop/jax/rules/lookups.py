"""Rules for gathers and scatters, whose table may be cut along the dims that are indexed."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Shape
from planner.extras import load
from planner.interop.jax.rules.calls import Call, Rule, Shards
from planner.ops import families
from planner.ops.factors import OpFactors


class Lookup(NamedTuple):
    """The dimension numbers of a gather or a scatter, under one set of names."""

    window_dims: tuple[int, ...]  # the dims of the rows that run along the table
    collapsed: tuple[int, ...]  # the dims of the table that the rows lack
    index_map: tuple[int, ...]  # the dim of the table for each entry of an index
    table_batch: tuple[int, ...]
    indices_batch: tuple[int, ...]

    @classmethod
    def of(cls, params: dict[str, Any]) -> Lookup:
        """Read them from an equation's parameters."""
        return cls(*map(tuple, params["dimension_numbers"]))

    def indexed(self, table: Shape, rows: Shape) -> list[int]:
        """Return the table's dims of which an index picks one element."""
        wide = [
            own for at, own in self.along_table(table).items() if rows[at] != 1 or table[own] == 1
        ]
        return [at for at in self.index_map if at not in wide]

    def along_table(self, table: Shape) -> dict[int, int]:
        """Return the table's dim for each of `window_dims`."""
        rest = [at for at in range(len(table)) if at not in self.collapsed + self.table_batch]
        return dict(zip(self.window_dims, rest))

    def arguments(self, table: Shape, rows: Shape) -> dict[str, Any]:
        """Return the keywords of `families.gather`."""
        batch = [at for at in range(len(rows)) if at not in self.window_dims]
        copied = {at: own for at, own in self.along_table(table).items() if rows[at] == table[own]}
        copied |= {batch[at]: own for at, own in zip(self.indices_batch, self.table_batch)}
        return {
            "indexed": self.indexed(table, rows),
            "from_table": copied,
            "from_indices": {at: own for own, at in enumerate(batch)},
        }


def _gather(call: Call) -> OpFactors | None:
    table, rows = call.shapes[0], call.result_shapes[0]
    if call.params["mode"].name == "ONE_HOT":
        return None
    return families.gather(
        table, call.shapes[1], rows, **Lookup.of(call.params).arguments(table, rows)
    )


def _scatter_add(call: Call) -> OpFactors:
    table, indices, rows = call.shapes
    return families.scatter_add(
        table, indices, rows, **Lookup.of(call.params).arguments(table, rows)
    )


def _scatter(call: Call) -> OpFactors:
    """Updates that replace or multiply cannot be dealt out and summed: each rank sees them all."""
    op = _scatter_add(call)
    factors = tuple(f._replace(reduced=None, whole=True) if f.reduced else f for f in op.factors)
    return dataclasses.replace(op, factors=factors, linear=(), added=())


def _local_indices(shards: Shards, rows: Shape, clips: bool) -> tuple[Any, Any, Any]:
    """Return the indices counted from this rank's part of the table, whether each is in that part,
    and whether it is in the table at all. Where 8 rows are cut in two, rank 1 has row 5 as row 1.
    """
    jnp, lookup, whole = load("jax.numpy"), Lookup.of(shards.call.params), shards.call.shapes[0]
    table, indices = shards.arrays[:2]
    indices = jnp.asarray(indices, "int32" if indices.dtype.itemsize < 4 else indices.dtype)
    windows = {own: rows[at] for at, own in lookup.along_table(whole).items()}
    last = np.array([whole[at] - windows.get(at, 1) for at in lookup.index_map], indices.dtype)
    if clips:
        indices = jnp.clip(indices, 0, last)
    cuts, indexed = shards.strategy.operands[0].dims, lookup.indexed(whole, rows)
    starts = [
        shards.rank.index(cuts[at] if at in indexed else ()) * table.shape[at]
        for at in lookup.index_map
    ]
    first = jnp.array(starts, indices.dtype)
    lengths = np.array([table.shape[at] for at in lookup.index_map], indices.dtype)
    is_own = ((indices >= first) & (indices < first + lengths)).all(-1)
    return indices - first, is_own, ((indices >= 0) & (indices <= last)).all(-1)


def _run_gather(shards: Shards) -> Any:
    call, table = shards.call, shards.arrays[0]
    along_table = Lookup.of(call.params).along_table(table.shape)
    lengths = {own: shards.result_shape[at] for at, own in along_table.items()}
    sizes = tuple(lengths.get(dim, n) for dim, n in enumerate(call.params["slice_sizes"]))
    if not (partial := shards.strategy.results[0].partial):
        return shards.bind(slice_sizes=sizes)
    jnp, lax = load("jax.numpy"), load("jax.lax")
    fills = call.params["mode"].name == "FILL_OR_DROP"
    indices, is_own, is_inside = _local_indices(shards, call.result_shapes[0], clips=not fills)
    options = {"mode": lax.GatherScatterMode.CLIP, "unique_indices": False}
    rows = shards.bind(table, indices, slice_sizes=sizes, indices_are_sorted=False, **options)
    batch = [at for at in range(rows.ndim) if at not in Lookup.of(call.params).window_dims]
    other = jnp.zeros(is_own.shape, rows.dtype)
    if fills:  # an index outside the table gives the fill value, which one addend supplies
        fill = jnp.array(call.params["fill_value"], rows.dtype)
        other = jnp.where(~is_inside & (shards.rank.index(partial) == 0), fill, other)
    mask, other = (lax.broadcast_in_dim(a, rows.shape, batch) for a in (is_own & is_inside, other))
    return lax.select(mask, rows, other)


def _run_scatter(shards: Shards) -> Any:
    call, (table, _, updates) = shards.call, shards.arrays
    indexed = Lookup.of(call.params).indexed(call.shapes[0], call.shapes[2])
    if not any(shards.strategy.operands[0].dims[at] for at in indexed):
        return shards.bind()
    indices, _, _ = _local_indices(shards, call.shapes[2], call.params["mode"].name == "CLIP")
    drop = load("jax.lax").GatherScatterMode.FILL_OR_DROP  # other ranks' rows are out of bounds
    return shards.bind(table, indices, updates, mode=drop, indices_are_sorted=False)


RULES = {
    "gather": Rule(_gather, _run_gather),
    **dict.fromkeys(["scatter-add", "scatter-sub"], Rule(_scatter_add, _run_scatter)),
    **dict.fromkeys(
        ["scatter", "scatter-mul", "scatter-min", "scatter-max"], Rule(_scatter, _run_scatter)
    ),
}

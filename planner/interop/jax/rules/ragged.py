"""The rule for `ragged_dot` and its gradients, the matmuls of a mixture of experts.

The rows of the left operand lie in groups, one for each expert, whose sizes are the third operand.
Both the rows and the experts may be cut. A rank then multiplies the rows that it holds by the
experts that it holds, and the other rows count as zeros.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from planner.extras import load
from planner.interop.jax.rules.calls import Call, Rule, Shards, linear_in_product
from planner.ops import families
from planner.ops.factors import OpFactors


class Ragged(NamedTuple):
    """Where the rows and the groups are. In a gradient of the weights, the rows are summed."""

    rows: int  # a dim of the left operand
    right_rows: int | None  # the same dim of the right operand, if the rows are summed
    groups: int | None  # otherwise, the right operand's dim of experts
    leading: list[int]  # the left operand's dims for which there are sizes each


def _ragged(call: Call) -> Ragged | None:
    numbers = call.params["ragged_dot_dimension_numbers"]
    (summed, right_summed), (batch, _) = numbers.dot_dimension_numbers
    (rows,) = numbers.lhs_ragged_dimensions
    if rows in batch or call.params["group_offset"] is not None:
        return None
    own = [dim for dim in range(len(call.shapes[0])) if dim not in (*summed, *batch)]
    alike = list(summed if rows in summed else own)
    leading = [*batch, *alike[: alike.index(rows)]] if len(call.shapes[2]) > 1 else []
    if rows in summed:
        return Ragged(rows, right_summed[alike.index(rows)], None, leading)
    return Ragged(rows, None, numbers.rhs_group_dimensions[0], leading)


def _describe(call: Call) -> OpFactors | None:
    if (ragged := _ragged(call)) is None or not all(map(math.prod, call.shapes)):
        return None
    made, (left_shape, right_shape, sizes) = families.FactorList(), call.shapes
    (summed, _), _ = _dot_numbers(call)
    left = [
        made.new(length, "sum" if dim in summed else None, positional=dim == ragged.rows)
        for dim, length in enumerate(left_shape)
    ]
    groups = made.new(sizes[-1], None if ragged.groups is None else "sum", positional=True)
    known = {own: left[dim] for dim, own in _on_the_right(call).items()}
    if ragged.groups is not None:
        known[ragged.groups] = groups
    right = [known.get(dim) or made.new(length) for dim, length in enumerate(right_shape)]
    result = [groups] if ragged.groups is None else []
    result += [left[dim] for dim in _kept(call)]
    result += [own for dim, own in enumerate(right) if dim not in known]
    of_sizes = [*[left[dim] for dim in ragged.leading], made.whole(sizes[-1])]
    flops = 2 * math.prod(left_shape)
    flops *= math.prod(length for dim, length in enumerate(right_shape) if dim not in known)
    op = made.op([left, right, of_sizes], [result], linear_in_product(call), flops)
    return dataclasses.replace(op, scratch=sum(left, groups)) if _is_dense() else op


def _is_dense() -> bool:
    """For a CPU, JAX makes a copy of the rows for each group, with the other groups' set to 0."""
    return bool(load("jax").default_backend() == "cpu")


def _run(shards: Shards) -> Any:
    jnp, lax, ragged = load("jax.numpy"), load("jax.lax"), _ragged(shards.call)
    assert ragged is not None
    (left, right, sizes), way, rank = shards.arrays, shards.strategy, shards.rank
    row_axes = way.operands[0].dims[ragged.rows]
    if ragged.groups is None:
        group_axes, groups = way.results[0].dims[0], shards.result_shape[0]
    else:
        group_axes, groups = way.operands[1].dims[ragged.groups], right.shape[ragged.groups]
    if not row_axes and not group_axes:
        return shards.bind()
    # Where each of this rank's groups begins and ends, counted within this rank's rows.
    rows = left.shape[ragged.rows]
    bounds = jnp.cumulative_sum(sizes.astype("int32"), axis=-1, include_initial=True)
    bounds = lax.dynamic_slice_in_dim(bounds, rank.index(group_axes) * groups, groups + 1, -1)
    bounds = jnp.clip(bounds - rank.index(row_axes) * rows, 0, rows)
    if not group_axes:
        return shards.bind(left, right, jnp.diff(bounds).astype(sizes.dtype))
    # The groups must start at row 0, so the rows of other ranks' groups are set to zero, and given
    # to the first group and the last.
    left = _only_rows(left, bounds, ragged.rows, ragged.leading)
    if ragged.right_rows is not None:
        leading = [_on_the_right(shards.call)[dim] for dim in ragged.leading]
        right = _only_rows(right, bounds, ragged.right_rows, leading)
    widened = bounds.at[..., 0].set(0).at[..., -1].set(rows)
    made = shards.bind(left, right, jnp.diff(widened).astype(sizes.dtype))
    if ragged.groups is None or _is_dense():
        return made
    # Those zeros times an expert's inf are NaN, which only JAX's dense form spreads to other rows.
    kept = _kept(shards.call)
    return _only_rows(made, bounds, kept.index(ragged.rows), [*map(kept.index, ragged.leading)])


def _only_rows(array: Any, bounds: Any, dim: int, leading: list[int]) -> Any:
    """Set to zero what lies before the first of some bounds along a dim, or after the last."""
    jnp, lax = load("jax.numpy"), load("jax.lax")
    order = sorted(range(len(leading)), key=leading.__getitem__)
    first, last = (
        lax.broadcast_in_dim(bounds[..., at].transpose(order), array.shape, sorted(leading))
        for at in (0, -1)
    )
    indices = lax.broadcasted_iota(bounds.dtype, array.shape, dim)
    return jnp.where((first <= indices) & (indices < last), array, jnp.zeros_like(array))


def _dot_numbers(call: Call) -> Any:
    """Return the summed dims of the two operands, and then their batch dims."""
    return call.params["ragged_dot_dimension_numbers"].dot_dimension_numbers


def _kept(call: Call) -> list[int]:
    """Return the left operand's dims that are not summed, in the order that the result has them."""
    (summed, _), (batch, _) = _dot_numbers(call)
    return [*batch, *[dim for dim in range(len(call.shapes[0])) if dim not in (*summed, *batch)]]


def _on_the_right(call: Call) -> dict[int, int]:
    """Return the right operand's dim for each summed or batch dim of the left."""
    (summed, right_summed), (batch, right_batch) = _dot_numbers(call)
    return dict(zip((*summed, *batch), (*right_summed, *right_batch)))


RULES = {"ragged_dot_general": Rule(_describe, _run)}

"""Find out whether an op on the addends of a Partial gives what it would give on their total.

On finite numbers it does, which is why the rules let Partials pass. It can fail once a rank makes
a value that is not finite:

    total    addends      op                      op of the total    total of the ops
    3        3, 0         x * inf                 inf                inf + nan
    1        3, -2        x / 0                   inf                inf - inf
    0        7e4, -7e4    round to float16        0                  inf - inf

An inf that an addend had already does no harm, since the total has it too. Nor does a NaN in any
operand, which spreads to the same elements either way.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops.factors import OpFactors

_ARITHMETIC = ("sum", "avg", "prod")  # the other Partials only choose among their addends


class AddendError(PlanError):
    """A rank's addend is not finite, though the total may be. `on_totals` gives a safe op."""


def addend_axes(layouts: Iterable[Layout]) -> set[int]:
    """Return the axes along which floats in these layouts are still to be added or multiplied."""
    return {
        axis
        for layout in layouts
        for axis, op in layout.partial_axes
        if op in _ARITHMETIC and layout.dtype.kind not in "biu"
    }


def are_finite(arrays: Iterable[Array]) -> bool:
    """Tell whether the arrays have no inf and no NaN."""
    return all(np.isfinite(array).all() for array in arrays)


def without_harmless_values(
    layouts: Sequence[Layout], shards: Sequence[Array], axes: set[int]
) -> list[Array]:
    """Return an op's operands with 1 for each NaN, and for each inf that meets no addend.

    `axes` are the `addend_axes` of its results. An operand that is replicated along one of them
    meets every addend. If the op gives finite results on these, it made no harmful value itself.
    """
    found = []
    for layout, shard in zip(layouts, shards):
        meets_addends = any(layout.placements[axis].is_replicated() for axis in axes)
        harmless = np.isnan(shard) if meets_addends else ~np.isfinite(shard)
        found.append(np.where(harmless, shard.dtype.type(1), shard))
    return found


def on_totals(op: OpFactors) -> OpFactors:
    """Return the same op, where no Partial passes and no rank does just a part of a sum.

    A lookup may still cut its table: one rank has each value, and the others have zeros.
    """
    factors = [
        factor._replace(whole=True) if factor.reduced and not factor.positional else factor
        for factor in op.factors
    ]
    return replace(op, factors=tuple(factors), linear=())

"""What a rank holds where a new Partial gives it no data."""

from typing import Any

import numpy as np

from placements.dtypes import float_limits, is_float
from planner.steps.inference import roles
from planner.steps.spans import common_spans, edges_of
from planner.steps.step import Step

_ONE_KEEPS = ("sum", "prod")  # with the other ops, every replica can keep the value


def identity(op: str, dtype: np.dtype[Any]) -> float:
    """Return the value that `op` ignores."""
    if dtype.kind == "b":
        return op in ("prod", "min", "all")
    if op in _ONE_KEEPS:
        return int(op == "prod")
    if not is_float(dtype):
        return int(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)
    infinity = -np.inf if op == "max" else np.inf
    if np.array(infinity).astype(dtype).astype(np.float64) == infinity:
        return infinity
    limits = float_limits(dtype)  # most float8 types have no infinity
    return float(limits.min if op == "max" else limits.max)


def partial_fill(step: Step, rank: int) -> tuple[bool, float]:
    """Return whether a rank keeps its data in a to_partial step, and what it fills in.

    The fill must be the identity once the earlier Partial axes have reduced it. So along an
    earlier sum or prod, coordinate 0 holds the identity and the rest hold that axis's own.
    """
    _, over, op = step._action
    before = step.before
    spans = common_spans(edges_of(before.mesh) + edges_of(step.layout.mesh))
    assert op is not None and spans is not None
    position, size = before.mesh._position(rank), before.mesh.size
    keeps, fill = True, op
    for span, role in reversed(list(zip(spans, roles(before, spans)))):
        if position // (size // span[1]) % (span[1] // span[0]):
            if span in over and role.letter == "R" and op in _ONE_KEEPS:
                keeps = False
            elif span < over[0] and role.op in _ONE_KEEPS:
                fill = role.op
    return keeps, 0 if op == "avg" else identity(fill, before.dtype)

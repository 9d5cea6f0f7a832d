"""Cut mesh axes into the parts that a sharding needs.

A row-major mesh position is a mixed-radix number. A span is some neighbouring digits of it: from
the stride `low` up to the stride `high`. An axis is a span, and so is a sub-axis. These
spans count from the minor end, as XLA does; those of `placements.spans` count from the major end.
"""

import itertools
import math
from collections.abc import Iterable

from placements.limits import MAX_AXES
from placements.mesh import ProcessMesh
from placements.spans import refined as split_at

Span = tuple[int, int]


def axis_spans(mesh: ProcessMesh) -> list[Span]:
    """Return the span of each axis."""
    strides = [math.prod(mesh.shape[axis:]) for axis in range(mesh.ndim + 1)]
    return list(zip(strides[1:], strides))


def refined(mesh: ProcessMesh, spans: Iterable[Span]) -> ProcessMesh | None:
    """Return the coarsest refinement in which each span is whole axes, if there is one.

    The parts of an axis x are named x_0, x_1, ..., major first.
    """
    own = axis_spans(mesh)
    points = sorted({point for span in (*own, *spans) for point in span})
    if points[-1] != mesh.size or any(b % a for a, b in itertools.pairwise(points)):
        return None
    if len(points) - 1 + mesh.shape.count(1) > MAX_AXES:
        return None
    return split_at(mesh, [mesh.size // point for point in points])


def axes_within(mesh: ProcessMesh, spans: Iterable[Span]) -> list[int]:
    """Return the axes that make up the spans, in turn and major first."""
    own = list(enumerate(axis_spans(mesh)))
    return [axis for low, high in spans for axis, (a, b) in own if low <= a < b <= high]


def common_mesh(first: ProcessMesh, second: ProcessMesh) -> ProcessMesh | None:
    """Return an unnamed mesh that refines both, if there is one."""
    if first.rank_ids != second.rank_ids or (both := refined(first, axis_spans(second))) is None:
        return None
    return both.regridded(both.shape, tuple(f"d{axis}" for axis in range(both.ndim)))

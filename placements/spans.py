"""Parts of mesh axes, named in a way that all refinements of a mesh agree on.

A rank's row-major position is a mixed-radix number. The span (lo, hi) is the digit of radix
hi / lo that has lo values above it: on x=2,y=4, x is (1, 2), y is (2, 8), y's minor half is (4, 8).
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from placements.limits import MAX_AXES
from placements.mesh import Ints, ProcessMesh, default_names

Span = tuple[int, int]


@lru_cache(maxsize=4096)
def prime_factors(number: int) -> tuple[int, ...]:
    """Return the prime factors, smallest first."""
    found = []
    prime = 2
    while prime * prime <= number:
        while number % prime == 0:
            found.append(prime)
            number //= prime
        prime += 1
    return tuple(found + [number] if number > 1 else found)


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    """Return all the divisors, smallest first."""
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *[number // d for d in small]}))


@lru_cache(maxsize=4096)
def largest_divisor(number: int, most: int) -> int:
    """Return the largest divisor of `number` that is no more than `most`."""
    return max([divisor for divisor in divisors(number) if divisor <= most])


def edges_of(mesh: ProcessMesh) -> tuple[int, ...]:
    """Return where the axes meet: axis i is the span (edges[i], edges[i + 1])."""
    return _edges(mesh.shape)


@lru_cache(maxsize=256)
def _edges(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape, operator.mul, initial=1))


def axis_spans(mesh: ProcessMesh, axes: Iterable[int]) -> tuple[Span, ...]:
    """Return the spans of whole axes."""
    edges = edges_of(mesh)
    return tuple([(edges[axis], edges[axis + 1]) for axis in axes])


def coordinate(position: int, size: int, span: Span) -> int:
    """Return the coordinate along a span of a position in a mesh of `size` ranks."""
    lo, hi = span
    return position // (size // hi) % (hi // lo)


def common_spans(edges: Iterable[int]) -> list[Span] | None:
    """Return the spans between the edges, or None if no one mesh has all those edges."""
    spans = list(itertools.pairwise(sorted(set(edges))))
    return None if any(hi % lo for lo, hi in spans) else spans


def shared_spans(a: ProcessMesh, b: ProcessMesh) -> list[Span] | None:
    """Return the axes of the coarsest mesh that refines both, if there is one. Do not change it."""
    return _shared_spans(a.shape, b.shape) if a.rank_ids == b.rank_ids else None


@lru_cache(maxsize=256)
def _shared_spans(a: tuple[int, ...], b: tuple[int, ...]) -> list[Span] | None:
    return common_spans(_edges(a) + _edges(b))


def prime_spans(spans: Iterable[Span]) -> list[Span]:
    """Cut spans into their prime factors, smallest major."""
    found = []
    for lo, hi in spans:
        for prime in prime_factors(hi // lo):
            found.append((lo, lo * prime))
            lo *= prime
    return found


def group_size(spans: Iterable[Span]) -> int:
    """Return the number of ranks that differ only along `spans`."""
    return math.prod([hi // lo for lo, hi in spans])


def split_positions(size: int, spans: Iterable[Span]) -> tuple[Ints, Ints]:
    """Return each position's group (the position of its first member) and index in that group."""
    group, member = np.arange(size), np.zeros(size, np.int64)
    for lo, hi in spans:
        coord, shape = np.arange(hi // lo)[:, None], (lo, hi // lo, size // hi)
        group = (group.reshape(shape) - coord * (size // hi)).ravel()
        member = (member.reshape(shape) * (hi // lo) + coord).ravel()
    return group, member


def group_of(mesh: ProcessMesh, spans: Iterable[Span], rank: int) -> tuple[int, ...]:
    """Return the ranks that differ from `rank` only along `spans`, in coordinate order."""
    positions = [own := mesh.position_of(rank)]
    for lo, hi in spans:
        stride, radix = mesh.size // hi, hi // lo
        moves = [(coord - own // stride % radix) * stride for coord in range(radix)]
        positions = [position + move for position in positions for move in moves]
    return tuple([mesh.rank_ids[position] for position in positions])


def rank_groups(mesh: ProcessMesh, spans: Sequence[Span]) -> Ints:
    """Return the ranks with one row for each group along `spans`."""
    order = np.argsort(split_positions(mesh.size, spans)[0], kind="stable")
    return mesh.mesh.ravel()[order].reshape(-1, group_size(spans))


def refined(mesh: ProcessMesh, edges: Iterable[int]) -> ProcessMesh:
    """Return `mesh` with its axes split at `edges`. The parts of y are named y_0, y_1, ..."""
    own = edges_of(mesh)
    extra = sorted(set(edges) - set(own))
    if not extra:
        return mesh
    shape: list[int] = []
    names: list[str] = []
    for name, (lo, hi) in zip(mesh.dim_names, itertools.pairwise(own)):
        inner = [edge for edge in extra if lo < edge < hi]
        for part, (start, stop) in enumerate(itertools.pairwise([lo, *inner, hi])):
            label = f"{name}_{part}" if inner else name
            while inner and (label in mesh.dim_names or label in names):
                label += "_"
            shape.append(stop // start)
            names.append(label)
    return mesh.regridded(tuple(shape), tuple(names))


def refined_for(mesh: ProcessMesh, spans: Iterable[Span]) -> ProcessMesh | None:
    """Return the coarsest refinement of `mesh` in which each span is whole axes, if there is one.

    On x=12, the span (1, 2) gives x_0=2,x_1=6. With (1, 3) as well there is none.
    """
    edges = [edge for span in spans for edge in span]
    parts = common_spans([*edges_of(mesh), *edges])
    if parts is None or len(parts) + mesh.shape.count(1) > MAX_AXES:
        return None
    return refined(mesh, edges)


def common_mesh(first: ProcessMesh, second: ProcessMesh) -> ProcessMesh | None:
    """Return a mesh with unnamed axes that refines both, if there is one."""
    if first.rank_ids != second.rank_ids:
        return None
    both = refined_for(first, itertools.pairwise(edges_of(second)))
    return None if both is None else both.regridded(both.shape, default_names(both.ndim))


def axes_within(mesh: ProcessMesh, spans: Iterable[Span]) -> list[int]:
    """Return the axes that make up each span in turn, major first, without those of size 1."""
    axes = list(enumerate(itertools.pairwise(edges_of(mesh))))
    return [axis for lo, hi in spans for axis, (start, stop) in axes if lo <= start < stop <= hi]


def span_names(mesh: ProcessMesh, spans: Sequence[Span]) -> list[str]:
    """Name spans by their axes. Part of an axis is written as in Shardy: y:(above)size."""
    names = []
    for name, (lo, hi) in zip(mesh.dim_names, itertools.pairwise(edges_of(mesh))):
        parts: list[Span] = []
        for start, stop in spans:
            start, stop = max(start, lo), min(stop, hi)
            if start < stop:
                parts.append((parts.pop()[0] if parts and parts[-1][1] == start else start, stop))
        names += [name if p == (lo, hi) else f"{name}:({p[0] // lo}){p[1] // p[0]}" for p in parts]
    return names

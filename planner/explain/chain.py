"""Turn a path of tile counts into shardings to constrain to, with as few permutes as possible."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from placements import Layout, ProcessMesh
from placements.spans import axes_within, axis_spans, prime_factors, refined_for
from planner.explain.counts import Counts, TooLarge, cheapest_counts, tiles
from planner.explain.groups import tile_counts

DimsMapping = tuple[tuple[int, ...], ...]  # the mesh axes on each dim, major first

_WIDTH = 48  # shardings tried for each set of tile counts, from each end
_WORTH_A_NEW_MESH = 0.8


@dataclass(frozen=True)
class Chain:
    """The shardings between the two ends, all on one mesh, and what XLA should move for them.

    `ends` are the source and the target on that mesh, or None for one that does not lie on it.
    """

    mesh: ProcessMesh
    layouts: tuple[Layout, ...]
    ends: tuple[Layout | None, Layout | None]
    traffic_bytes: int
    largest_shard_bytes: int


def _in_primes(mesh: ProcessMesh) -> ProcessMesh:
    """Split each axis into its prime factors, the smallest minor: x=6 becomes x_0=3,x_1=2."""
    spans = []
    for lo, hi in axis_spans(mesh, range(mesh.ndim)):
        for prime in prime_factors(hi // lo):
            spans.append((hi // prime, hi))
            hi //= prime
    return refined_for(mesh, spans) or mesh


def _mapping(layout: Layout, mesh: ProcessMesh) -> DimsMapping | None:
    """Return the axes of `mesh` on each dim of a layout, if whole axes cut it that way."""
    if layout.mesh.rank_ids != mesh.rank_ids:
        return None
    found = tuple(
        tuple(axes_within(mesh, axis_spans(layout.mesh, axes)))
        for axes in layout.multi_dims_mapping
    )
    counts = [math.prod(mesh.shape[axis] for axis in axes) for axes in found]
    return found if counts == tile_counts(layout) else None


def _stand_in(layout: Layout, mesh: ProcessMesh) -> DimsMapping | None:
    """Return axes that give the same tile counts, which XLA reaches with one permute."""
    free = [axis for axis in range(mesh.ndim) if mesh.shape[axis] > 1]
    found = []
    for dim in layout.dim_splits:
        axes, left = [], dim.blocks
        for axis in list(free):
            if left % mesh.shape[axis] == 0:
                left //= mesh.shape[axis]
                axes.append(axis)
                free.remove(axis)
        if left > 1:
            return None
        found.append(tuple(axes))
    return tuple(found)


class _Namer:
    """Chooses which axes of one mesh make each move."""

    def __init__(self, mesh: ProcessMesh, like: Layout) -> None:
        self.mesh, self.like = mesh, like

    def stacks(self, mapping: DimsMapping) -> DimsMapping:
        """Add the replicated axes as a last entry."""
        used = {axis for axes in mapping for axis in axes}
        free = (a for a, size in enumerate(self.mesh.shape) if size > 1 and a not in used)
        return (*mapping, tuple(free))

    def sizes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(self.mesh.shape[axis] for axis in axes))

    def counts(self, mapping: DimsMapping) -> Counts:
        return tuple(map(self.sizes, self.stacks(mapping)))

    def shard_bytes(self, mapping: DimsMapping) -> int:
        lengths = (-(-n // count) for n, count in zip(self.like.shape, tiles(self.counts(mapping))))
        return math.prod(lengths) * self.like.dtype.itemsize

    def layout(self, mapping: DimsMapping) -> Layout:
        shape, dtype = self.like.shape, self.like.dtype
        return Layout.from_dims_mapping(self.mesh, mapping, shape=shape, dtype=dtype)

    def _picks(self, axes: tuple[int, ...], wanted: Counter[int]) -> Iterator[tuple[int, ...]]:
        """Yield sequences of axes of the wanted sizes, the minor ones in their own order first."""
        if not wanted:
            yield ()
        for axis in reversed(axes):
            if wanted[self.mesh.shape[axis]]:
                rest = tuple(other for other in axes if other != axis)
                for head in self._picks(rest, wanted - Counter([self.mesh.shape[axis]])):
                    yield (*head, axis)

    def after(self, mapping: DimsMapping, counts: Counts) -> Iterator[DimsMapping]:
        """Yield the shardings with these counts that are one move away."""
        stacks, now = self.stacks(mapping), self.counts(mapping)
        origin = next(at for at, sizes in enumerate(now) if len(sizes) > len(counts[at]))
        target = next(at for at, sizes in enumerate(now) if len(sizes) < len(counts[at]))
        wanted = Counter(now[origin]) - Counter(counts[origin])
        for moved in itertools.islice(self._picks(stacks[origin], wanted), _WIDTH):
            found = list(stacks)
            found[origin] = tuple(axis for axis in stacks[origin] if axis not in moved)
            found[target] += moved
            yield tuple(found[:-1])

    def reachable(self, start: DimsMapping, path: list[Counts]) -> list[list[DimsMapping]]:
        """Return, for each point of the path, some shardings that its moves lead to."""
        layers = [[start]]
        for counts in path[1:]:
            options = itertools.zip_longest(*(self.after(known, counts) for known in layers[-1]))
            found = dict.fromkeys(m for row in itertools.islice(options, 8) for m in row if m)
            layers.append(list(found)[:_WIDTH])
        return layers

    def permute_bytes(self, a: DimsMapping, b: DimsMapping) -> int:
        """Return the traffic of the permute that XLA must add to a move, at its smaller end."""
        lost = [x[len(y) :] for x, y in zip(a, b) if x[: len(y)] == y != x]
        gained = [y[len(x) :] for x, y in zip(a, b) if y[: len(x)] == x != y]
        nested = len(lost) + len(gained) == sum(x != y for x, y in zip(a, b))
        if nested and (not lost or not gained or lost == gained):
            return 0
        return min(self.shard_bytes(a), self.shard_bytes(b))

    def move_bytes(self, a: DimsMapping, b: DimsMapping) -> int:
        """Return the traffic of a slice, a gather or an all-to-all, and of any permute."""
        before, after = tiles(self.counts(a)), tiles(self.counts(b))
        factor = math.prod(x // y for x, y in zip(before, after) if x > y)
        shard = self.shard_bytes(a)
        swaps = math.prod(before) == math.prod(after)
        return shard * (factor - 1) // (factor if swaps else 1) + self.permute_bytes(a, b)

    def named(self, start: DimsMapping, goal: DimsMapping, path: list[Counts]) -> list[DimsMapping]:
        """Return a sharding for each point of the path."""
        forward = self.reachable(start, path)
        meets = self.counts(goal) == path[-1]
        backward = self.reachable(goal, path[::-1])[::-1] if meets else [[] for _ in path]
        routes = [(0, [start])]
        for layer in [*(a + b for a, b in zip(forward[1:-1], backward[1:-1])), [goal]]:
            routes = [
                min(
                    (cost + self.permute_bytes(route[-1], mapping), [*route, mapping])
                    for cost, route in routes
                )
                for mapping in dict.fromkeys(layer)
            ]
        return routes[0][1]

    def shortened(self, route: list[DimsMapping]) -> list[DimsMapping]:
        """Drop the stops inside a run of slices or of gathers, as XLA does either in one go."""
        totals = [math.prod(tiles(self.counts(mapping))) for mapping in route]
        inner = zip(route[1:], totals, totals[1:], totals[2:])
        stops = [stop for stop, a, b, c in inner if not (a < b < c or a > b > c)]
        return [route[0], *stops, route[-1]]


def _chain_on(mesh: ProcessMesh, src: Layout, dst: Layout) -> Chain | None:
    exact = [_mapping(layout, mesh) for layout in (src, dst)]
    start, goal = (known or _stand_in(end, mesh) for known, end in zip(exact, (src, dst)))
    if start is None or goal is None:
        return None
    namer = _Namer(mesh, src)
    path = cheapest_counts(namer.counts(start), namer.counts(goal), src.shape)
    if path is None:
        return None
    route = namer.shortened(namer.named(start, goal, path))
    traffic = sum(itertools.starmap(namer.move_bytes, itertools.pairwise(route)))
    traffic += sum(namer.shard_bytes(end) for end, known in zip((start, goal), exact) if not known)
    first, last = (namer.layout(known) if known else None for known in exact)
    largest = max(map(namer.shard_bytes, route))
    return Chain(mesh, tuple(map(namer.layout, route[1:-1])), (first, last), traffic, largest)


def find_chain(src: Layout, dst: Layout, mesh: ProcessMesh) -> Chain | None:
    """Return shardings that XLA goes through without replicating, or None if there are none.

    They use whole axes of `mesh`, unless parts of axes save a fifth of the traffic.
    """
    best = _chain_on(mesh, src, dst)
    if (fine := _in_primes(mesh)) == mesh:
        return best
    try:
        other = _chain_on(fine, src, dst)
    except TooLarge:
        if best is None:
            raise
        return best
    if other and (best is None or other.traffic_bytes <= _WORTH_A_NEW_MESH * best.traffic_bytes):
        return other
    return best

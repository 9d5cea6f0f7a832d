"""Search the tile counts that XLA can step between without replicating.

Whether XLA has a rule for a reshard depends only on how many tiles each dim has: it puts them on
the right devices with a permute of its own. The rules relied on here are to cut replicas into
tiles, to gather tiles into replicas, and to move a factor from one dim to another.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

# The sizes of the mesh axes on each dim, sorted, and last those of the axes that are replicated.
Sizes = tuple[int, ...]
Counts = tuple[Sizes, ...]

MAX_STATES = 20_000
_SPARE_DIMS = 2


class TooLarge(Exception):
    """The search ran out of its budget."""


@lru_cache(maxsize=4096)
def _parts(sizes: Sizes) -> tuple[tuple[Sizes, Sizes, int], ...]:
    """Return each way to take some sizes: those taken, those left, and the product taken."""
    runs = [(size, len(list(run))) for size, run in itertools.groupby(sizes)]
    found = []
    for numbers in itertools.product(*(range(count + 1) for _, count in runs)):
        taken = tuple(size for (size, _), n in zip(runs, numbers) for _ in range(n))
        left = tuple(size for (size, count), n in zip(runs, numbers) for _ in range(count - n))
        found.append((taken, left, math.prod(taken)))
    return tuple(found[1:])


def tiles(counts: Counts) -> tuple[int, ...]:
    """Return the number of tiles on each dim."""
    return tuple(map(math.prod, counts[:-1]))


def _moves(
    counts: Counts, shape: Sequence[int], room: Sequence[Sequence[int]]
) -> Iterator[tuple[int, Counts]]:
    """Yield each next state with its traffic, in units of the tensor over devices squared."""
    pool = len(counts) - 1
    products = list(map(math.prod, counts))
    shard = products[pool] * math.prod(products)
    for origin, sizes in enumerate(counts):
        for taken, left, factor in _parts(sizes):
            for target, there in enumerate(counts):
                if target == origin:
                    continue
                if target == pool:
                    cost = shard * (factor - 1)
                elif all(length % (products[target] * factor) for length in room[target]):
                    continue
                elif origin == pool:
                    cost = 0
                elif products[origin] != products[target] * factor and (
                    shape[origin] % products[origin] or shape[target] % (products[target] * factor)
                ):
                    continue  # padded dims can only swap their counts
                else:
                    cost = shard - shard // factor
                after = list(counts)
                after[origin], after[target] = left, tuple(sorted(there + taken))
                yield cost, tuple(after)


def cheapest_counts(start: Counts, goal: Counts, shape: Sequence[int]) -> list[Counts] | None:
    """Return the cheapest path on which no device holds the whole tensor, if there is one."""
    first, last = tiles(start), tiles(goal)
    idle = [dim for dim in range(len(shape)) if first[dim] == last[dim] == 1]
    devices = math.prod(map(math.prod, start))
    unused = sorted(idle, key=lambda dim: -math.gcd(shape[dim], devices))[_SPARE_DIMS:]
    # A dim may be cut into any count that divides it, or that divides the count at either end.
    room = [() if d in unused else (n, first[d], last[d]) for d, n in enumerate(shape)]
    before: dict[Counts, Counts] = {}
    best = {start: (0, 0)}
    queue = [(0, 0, start)]
    while queue:
        cost, hops, counts = heapq.heappop(queue)
        if (cost, hops) > best[counts]:
            continue
        if tiles(counts) == last:
            path = [counts]
            while path[-1] != start:
                path.append(before[path[-1]])
            return path[::-1]
        if len(best) > MAX_STATES:
            raise TooLarge
        for price, after in _moves(counts, shape, room):
            merit = (cost + price, hops + 1)
            if any(after[:-1]) and (after not in best or merit < best[after]):
                best[after], before[after] = merit, counts
                heapq.heappush(queue, (*merit, after))
    return None

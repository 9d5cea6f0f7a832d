"""The same tensor with its lengths rounded so that every cut divides them, as a source of bounds.

On 1,024 ranks, 50,176 rows take the place of 50,257. Uneven shards can only make the busiest rank
busier, so what the rounded tensor must cost is a good guide to what the real one must. That is not
a proof. These bounds only choose which routes get priced, and are never shown as a floor.
"""

from __future__ import annotations

import math

from placements import Layout
from placements.split import DimSplit
from planner.search.even.astar import EvenSearch, EvenSearches
from planner.search.even.move_table import Market
from planner.search.even.states import State, atoms_of, shared_factors


def with_lengths(layout: Layout, lengths: tuple[int, ...]) -> Layout:
    """Return the same cuts on a tensor of other lengths, which they must divide."""
    dims = tuple([DimSplit(length, dim.cuts) for length, dim in zip(lengths, layout.dim_splits)])
    return Layout.from_splits(layout.mesh, layout.dtype, dims, layout.partial_axes)


def rounded_length(old: DimSplit, new: DimSplit, ranks: int) -> int:
    """Return the nearest length that both splits divide, and that all the ranks can share."""
    unit = math.lcm(old.cells, new.cells, ranks)
    return max(1, (old.length + unit // 2) // unit) * unit


class Rounded:
    """The states of one rounded tensor, and bounds on the real tensor's cost between them."""

    def __init__(self, market: Market, real: Layout) -> None:
        self.market, self.space = market, market.space
        self.is_real = real.shape == self.space.shape
        # Bytes scale with the elements. Time does not, so it is only ever scaled down.
        self._real, self._rounded = math.prod(real.shape), self.space.elements
        if market.request.topology:
            self._real = min(self._real, self._rounded)
        self._shape = real.shape
        self._states: dict[Layout, State | None] = {}
        self._searched: dict[tuple[State, State], tuple[int, bool]] = {}  # a bound, or the cost
        self._plain: dict[tuple[int, ...], State] = {}
        self._layouts: dict[tuple[State, str], Layout] = {}

    def know(self, layout: Layout, state: State) -> None:
        """Record a layout's state, which spares `state` working it out."""
        self._states[layout] = state

    def state(self, layout: Layout) -> State | None:
        """Return the state with a real layout's cuts, if this space has one."""
        if layout not in self._states:
            space, even = self.space, with_lengths(layout, self.space.shape)
            atoms, whole = atoms_of(even), space.layout((0,) * len(space.spans))
            edges = {edge for span in space.spans for edge in span}
            spans = shared_factors([whole, even], [[], atoms], edges)
            fits = atoms is not None and spans == space.spans
            self._states[layout] = space.state(even, atoms or []) if fits else None
        return self._states[layout]

    def plain_state(self, roles: tuple[int, ...], axes: list[list[int]]) -> State:
        """Return the state in which axes, given as their factors, cut dims in mesh order.

        A positive role is 1 more than the dim that the axis cuts. Any other is held as it is.
        """
        if (found := self._plain.get(roles)) is None:
            space, blocks, state = self.space, [1] * len(self._shape), []
            for role, factors in zip(roles, axes):
                for factor in factors:
                    if role > 0:
                        lo = blocks[role - 1]
                        blocks[role - 1] *= space.radices[factor]
                    state.append(space.number(role - 1, lo, blocks[role - 1]) if role > 0 else role)
            found = self._plain[roles] = tuple(state)
        return found

    def real_layout(self, state: State, rule: str) -> Layout:
        """Return a state's cuts on the real tensor, by a rule for uneven dims."""
        if (found := self._layouts.get((state, rule))) is None:
            even = self.space.layout(state)
            dims = [DimSplit(n, dim.cuts, rule) for n, dim in zip(self._shape, even.dim_splits)]
            found = Layout.from_splits(even.mesh, even.dtype, tuple(dims), even.partial_axes)
            self._layouts[state, rule] = found
        return found

    def least(self, before: State, after: State) -> int:
        """Return about the least that any route between two states costs."""
        return self.market.table(before, after).remaining(before)[0] * self._real // self._rounded

    def may_cost_less(self, before: State, after: State, limit: int) -> bool:
        """Tell whether a direct route may cost less than `limit`, by searching for one."""
        limit = limit * self._rounded // self._real + 1
        least, exact = self._searched.get((before, after), (0, False))
        if least < limit and not exact:
            cost = EvenSearch(self.market, [before, after]).cost_below(limit)
            least = limit if cost is None else cost
            self._searched[before, after] = least, cost is not None
        return least < limit


class RoundedTensors:
    """Makes the `Rounded` of each pair. Pairs with the same rounded tensor get the same one."""

    def __init__(self, searches: EvenSearches) -> None:
        self._searches = searches
        self._made: dict[Market, Rounded] = {}

    def around(self, src: Layout, dst: Layout) -> Rounded | None:
        """Return the rounded tensor for a pair on one mesh whose split factors nest."""
        dims = zip(src.dim_splits, dst.dim_splits)
        lengths = tuple([rounded_length(old, new, src.mesh.size) for old, new in dims])
        if math.prod(lengths) * src.dtype.itemsize >= 2**63:
            return None
        ends = [with_lengths(end, lengths) for end in (src, dst)]
        if (search := self._searches.between(*ends)) is None:
            return None
        if (found := self._made.get(search.market)) is None:
            found = self._made[search.market] = Rounded(search.market, src)
        found.know(src, search.start)
        found.know(dst, search.target)
        return found

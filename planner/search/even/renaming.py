"""Rename the digits of a pair, so that all the pairs of one pattern share one search.

If every factor of a mesh is the same prime, any two digits nest, and a step's cost depends only on
which factors hold the same digit before and after it. It does not matter what dim the digit is on.
So the digits are numbered in the order in which they turn up, the target's first. On x=2,y=2:

    S(0),S(1) -> S(1),R     [(0,1,2) (1,1,2)] -> [(1,1,2) R]     [2 1] -> [1 R]
    S(2),S(0) -> S(0),R     [(2,1,2) (0,1,2)] -> [(0,1,2) R]     [2 1] -> [1 R]

Where prices allow it, the factors of each level are also sorted by what they want and hold.

The search runs on a model tensor with as many elements, in which each digit is a dim of its own.
Its path is then named back. The model's tables are kept between calls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from placements import Layout
from placements.limits import MAX_AXES, MAX_BLOCKS
from placements.mesh import ProcessMesh
from placements.split import DimSplit
from planner.search.even.move_table import PricedSpace, Tables
from planner.search.even.situations import situations_toward
from planner.search.even.states import NOT_DIGITS, Space, State, has_mixed_ops
from planner.search.memory import WeighedCache
from planner.search.request import Request

MOST_MOVES_KEPT = 30_000  # in the tables of all models, which is about 20 MiB
_AXES = tuple([f"factor{index}" for index in range(MAX_AXES)])


def _new_model(
    mesh: ProcessMesh, digits: int, elements: int, dtype: np.dtype[Any], request: Request
) -> Tables:
    """Return the tables of a model tensor that has so many digits.

    Threads may share it. All its digits are numbered here, and its tables only gain entries that
    any thread would have worked out alike.
    """
    prime = mesh.shape[0]
    shape = (prime,) * digits + (elements // prime**digits,)
    like = Layout.from_splits(mesh, dtype, tuple(map(DimSplit, shape)), ())
    space = Space(like, mesh, tuple([(prime**at, prime ** (at + 1)) for at in range(mesh.ndim)]))
    for dim in range(digits):
        space.number(dim, 1, prime)
    space.is_model = True
    return Tables(PricedSpace(space, request))


model_tables = WeighedCache(_new_model, attrgetter("priced.weight"), MOST_MOVES_KEPT)


class Renaming:
    """Takes the pairs of a real space to its model, and their paths back. Get one from `of`."""

    def __init__(self, space: Space, tables: Tables, finest: list[int]) -> None:
        self.tables, self._space, self._finest = tables, space, finest
        pricing = tables.priced.pricing
        levels = list(pricing.levels)
        # Factors of one level may change places too, if the levels run from the outside in.
        in_order = pricing.is_symmetric and levels == sorted(levels, reverse=True)
        self._groups = [levels[0] - level for level in levels] if in_order else None

    @classmethod
    def of(cls, space: Space, request: Request) -> Renaming | None:
        """Return the renaming, if the mesh has one prime.

        In bytes a search is so short that renaming would not pay.
        """
        if len(set(space.radices)) != 1 or request.collectives or not request.topology:
            return None
        prime, factors = space.radices[0], len(space.radices)
        most = prime ** int(math.log(MAX_BLOCKS, prime))
        finest = [math.gcd(length, most) for length in space.shape]  # the most blocks of each dim
        # A state and the target hold two digits for each factor at most, so more are of no use.
        digits = min(round(math.log(math.prod(finest), prime)), 2 * factors)
        if digits < 2 * factors and space.elements % prime ** (digits + 1) == 0:
            return None  # a dim has more digits than it may be cut by
        mesh = space.mesh.regridded(tuple(space.radices), _AXES[:factors])
        tables = model_tables(mesh, digits, space.elements, space.dtype, request)
        return cls(space, tables, finest)

    def fits(self, state: State) -> bool:
        """Tell whether a state has no digit that a split factor of another prime has shifted."""
        digits, finest = self._space.digits, self._finest
        return all(finest[digits[held].dim] % digits[held].hi == 0 for held in state if held > 0)

    def renamed(self, start: State, target: State) -> tuple[State, State, Sequence[int]]:
        """Return a pair as states of the model, and the real factor behind each of the model's."""
        order: Sequence[int] = range(len(start))
        if self._groups and not has_mixed_ops(start + target):
            situations = situations_toward(target, self._groups)(start)
            order = sorted(order, key=situations.__getitem__)
        names = NOT_DIGITS.copy()
        unnamed = len(names) - 1
        goal, begin = (
            tuple([names.setdefault(state[factor], len(names) - unnamed) for factor in order])
            for state in (target, start)
        )
        return begin, goal, order

    def named_back(
        self, start: State, target: State, order: Sequence[int], states: list[State]
    ) -> list[State]:
        """Return the real states on a path of the model. Spares get the coarsest digits left."""
        held = [state[factor] for state in (target, start) for factor in order]
        real = list(dict.fromkeys([digit for digit in held if digit > 0]))
        count, prime = max(map(max, states)), self._space.radices[0]
        for dim, finest in enumerate(self._finest):
            lo = 1
            while len(real) < count and lo < finest:
                if (digit := self._space.number(dim, lo, lo * prime)) not in real:
                    real.append(digit)
                lo *= prime
        names = NOT_DIGITS | dict(enumerate(real, 1))
        places = sorted(range(len(order)), key=order.__getitem__)
        return [tuple([names[state[place]] for place in places]) for state in states]

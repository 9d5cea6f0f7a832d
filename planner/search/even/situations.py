"""What a price or a bound needs to know of two states. It is kept under this summary.

A factor's situation is what sort of role it wants, and what it holds: its own digit, the digit that
some other factor wants, a digit that none wants, a replica or an op. Which dim a digit is on does
not matter. So these two pairs have one summary, and the same costs:

    [(0,1,2) (1,1,2)] -> [(1,1,2) R]          [(2,2,4) (0,1,2)] -> [(0,1,2) R]
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from planner.search.even.states import NOT_DIGITS, Space, State, mask_of

_OWN, _UNWANTED, _WANTED = 1, 2, 3  # to the last is added the group of the factor that wants it
_ROOM = 2**10  # more than the values that any part of a situation can take


def situations_toward(target: State, groups: Sequence[int]) -> Callable[[State], list[int]]:
    """Return what gives each factor's situation as a number. Those of one group are alike.

    Sorted, the numbers run by group, then by what is wanted, and then by what is held.
    """
    wants = [(group * _ROOM + min(want, 1)) * _ROOM for group, want in zip(groups, target)]
    roles = {want: _WANTED + group for want, group in zip(target, groups)} | NOT_DIGITS
    return lambda state: [
        base + (_OWN if held == want else roles.get(held, _UNWANTED))
        for base, held, want in zip(wants, state, target)
    ]


def summary_toward(
    space: Space, target: State, groups: Sequence[int]
) -> Callable[[State], Hashable]:
    """Return what gives the summary of a state. Factors of one group may change places in it.

    A state has none if one of its digits overlaps one of the target's, and is not equal to it.
    """
    situations, mask = situations_toward(target, groups), mask_of(target)
    if space.is_model:
        return lambda state: tuple(sorted(situations(state)))
    return lambda state: tuple(sorted(situations(state))) if space.lined_up(state, mask) else None

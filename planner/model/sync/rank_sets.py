"""Sets of ranks, numbered so that arrays can refer to them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from placements.mesh import Ints


def repeat_indices(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each index `counts` times. Return the indices, and each one's place in its run.

    >>> [column.tolist() for column in repeat_indices(np.array([2, 0, 3]))]
    [[0, 0, 2, 2, 2], [0, 1, 0, 1, 2]]
    """
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """Return the distinct keys in order, and each key's index among them."""
    found, index = np.unique(keys, return_inverse=True)
    return found, index.astype(np.int64, copy=False)


class RankSets:
    """Sorted sets of seats, each stored once and known by its number.

    The members of all the sets lie end to end in `seats`, and an index into that is a *slot*.

    >>> sets = RankSets()
    >>> sets.number([[0, 1], [2], [0, 1]]).tolist()
    [0, 1, 0]
    >>> sets.seats.tolist(), sets.starts.tolist()
    ([0, 1, 2], [0, 2, 3])
    >>> [column.tolist() for column in sets.members(np.array([1, 0]))]
    [[0, 1, 1], [2, 0, 1]]
    """

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {}
        self._rows: list[tuple[int, ...]] = []
        self._flat: tuple[Ints, Ints] | None = None

    def number(self, rows: Iterable[Iterable[int]]) -> Ints:
        """Return the numbers of some sets, adding those that are new."""
        numbers, before = self._numbers, len(self._numbers)
        found = [numbers.setdefault(tuple(row), len(numbers)) for row in rows]
        if len(numbers) > before:
            self._flat, self._rows = None, list(numbers)
        return np.array(found, np.int64)

    def __len__(self) -> int:
        return len(self._numbers)

    def _arrays(self) -> tuple[Ints, Ints]:
        if self._flat is None:
            seats = np.array([seat for row in self._numbers for seat in row], np.int64)
            self._flat = seats, np.cumsum([0, *map(len, self._numbers)], dtype=np.int64)
        return self._flat

    @property
    def seats(self) -> Ints:
        """The members of all the sets, end to end. An index into this is a slot."""
        return self._arrays()[0]

    @property
    def starts(self) -> Ints:
        """Each set's first slot, and the end of the last."""
        return self._arrays()[1]

    def listed(self, number: int) -> tuple[int, ...]:
        """Return the seats of one set."""
        return self._rows[number]

    def sizes(self, sets: Ints) -> Ints:
        """Return the number of members of each set."""
        return self.starts[sets + 1] - self.starts[sets]

    def slots(self, sets: Ints) -> tuple[Ints, Ints]:
        """Return, for each member of each set, the index into `sets` and the slot."""
        index, place = repeat_indices(self.sizes(sets))
        return index, self.starts[sets][index] + place

    def members(self, sets: Ints) -> tuple[Ints, Ints]:
        """Return, for each member of each set, the index into `sets` and the seat."""
        index, slot = self.slots(sets)
        return index, self.seats[slot]


class ByNode:
    """The sets that exist so far, each divided into groups of members that share a node.

    `node` is the node of each seat. Below, nodes have two seats, so the set {0, 1, 4} has group 0
    on the first node, none on the second, and group 1 on the third:

    >>> sets = RankSets()
    >>> which = sets.number([[0, 1, 4]])
    >>> nodes = ByNode(sets, np.arange(6) // 2)
    >>> nodes.group(0), nodes.group(1)
    ([0, 1], [4])
    >>> nodes.group_on_node_of(which.repeat(3), np.array([1, 2, 5])).tolist()
    [0, -1, 1]
    """

    def __init__(self, sets: RankSets, node: Ints) -> None:
        self.seats, self._node = sets.seats, node
        self._span = int(node.max(initial=0)) + 1
        owner = repeat_indices(np.diff(sets.starts))[0]
        self._keys, self.group_of_slot = distinct(owner * self._span + node[self.seats])
        self.sizes = np.bincount(self.group_of_slot, minlength=len(self._keys))
        self.starts = np.cumsum(self.sizes) - self.sizes

    def group_on_node_of(self, sets: Ints, seats: Ints) -> Ints:
        """For each set and seat, return the set's group on that seat's node, or -1 if none is."""
        keys = sets * self._span + self._node[seats]
        at = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where(self._keys[at] == keys, at, -1)

    def group(self, number: int) -> list[int]:
        """Return the seats of one group."""
        start = self.starts[number]
        found: list[int] = self.seats[start : start + self.sizes[number]].tolist()
        return found

"""Who sends what to whom in a step.

A routing answers two ways: message by message, and as each rank's totals. The totals come from
array arithmetic that never lists the messages, of which there may be ranks squared.

A rank's position is its row-major place in a mesh. Arrays over ranks are indexed by position.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from placements import Layout
from placements.holdings import Holdings
from placements.mesh import Ints
from placements.regions import Region, intersect
from placements.split import changes, totals
from planner.steps.inference import Action


class Message(NamedTuple):
    """Elements `start` to `stop`, row-major, of the piece that two ranks' shards share."""

    sender: int
    receiver: int
    start: int
    stop: int
    operand: int = 0  # its place among the addends that the receiver combines


class Load(NamedTuple):
    """Elements sent by each position of the old mesh, and received by each of the new."""

    sent: Ints
    received: Ints


class Routing(ABC):
    """The messages of one step.

    `tiers` are the sizes of nested units of consecutive ranks: nodes, then racks. Where several
    ranks could send a piece, those in the receiver's smallest unit do.
    """

    def __init__(self, before: Layout, after: Layout, tiers: tuple[int, ...]) -> None:
        self.before, self.after, self.tiers = before, after, tiers
        self.old, self.new = Holdings(before), Holdings(after)
        fits = before.nbytes * 2 * max(before.mesh.size, after.mesh.size) < 2**63
        self.exact = np.int64 if fits else object

    @abstractmethod
    def incoming(self, rank: int) -> list[Message]:
        """Return what a rank of the new mesh receives, with what it keeps as sent by itself."""

    @abstractmethod
    def outgoing(self, rank: int) -> list[Message]:
        """Return what a rank of the old mesh sends to others."""

    @abstractmethod
    def loads(self) -> list[Load]:
        """Return the traffic inside each tier but outside the one before, then outside all."""

    @abstractmethod
    def peers(self) -> int:
        """Return about how many others the busiest rank talks to."""

    def messages(self) -> Iterator[Message]:
        """Yield every message between different ranks."""
        for rank in self.before.mesh.rank_ids:
            yield from self.outgoing(rank)

    def piece(self, message: Message) -> Region:
        """Return the region of which a message is a part."""
        return intersect(self.before.owned(message.sender), self.after.owned(message.receiver))

    def busiest(self) -> int:
        """Return the most elements that any rank sends or receives."""
        return busiest(self.loads())


def busiest(loads: list[Load]) -> int:
    """Return the most elements that any rank sends or receives, over all the levels."""
    return max([int(sum(side[1:], side[0]).max()) for side in zip(*loads)])


MakeRouting = Callable[[Layout, Layout, tuple[int, ...], Action], Routing]


def _made(make: MakeRouting, *arguments: Any) -> Routing:
    return make(*arguments)


# Routings hold arrays over all ranks, so a few are kept here and none on the cached plans.
_small_routings, _large_routings = lru_cache(maxsize=16)(_made), lru_cache(maxsize=2)(_made)


def cached_routing(
    make: MakeRouting, before: Layout, after: Layout, tiers: tuple[int, ...], action: Action
) -> Routing:
    """Return `make(before, after, tiers, action)`, which may have been made a moment ago."""
    small = max(before.mesh.size, after.mesh.size) <= 2**14
    return (_small_routings if small else _large_routings)(make, before, after, tiers, action)


class Grouping:
    """Items grouped by equal key, each group in order of `tiebreak`.

    For each group, `keys` has its key, `counts` its size and `first` its first item. For each item,
    `group` has the number of its group and `index` its place there. `order` lists the items, group
    after group, and `starts` says where each group begins in that list.

    >>> found = Grouping(np.array([7, 3, 7]), tiebreak=np.array([1, 0, 0]))
    >>> found.order.tolist(), found.group.tolist(), found.index.tolist()
    ([1, 2, 0], [1, 0, 1], [1, 0, 0])
    """

    def __init__(self, keys: Ints, tiebreak: Ints) -> None:
        self.order = np.lexsort((tiebreak, keys))
        ordered = keys[self.order]
        opens = changes(ordered)
        self.starts = np.flatnonzero(opens)
        self.keys = ordered[self.starts]
        self.counts = np.concatenate((self.starts[1:], [len(keys)])) - self.starts
        self.first = self.order[self.starts]
        self.group = np.empty(len(keys), np.int64)
        self.group[self.order] = np.cumsum(opens) - 1
        self.index = np.empty(len(keys), np.int64)
        self.index[self.order] = np.arange(len(keys))
        self.index -= self.starts[self.group]

    def find(self, keys: Ints) -> tuple[Ints, Ints]:
        """Return where each key's items start in `order`, and how many there are."""
        at = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.starts[at], np.where(self.keys[at] == keys, self.counts[at], 0)

    def members(self, key: int) -> Ints:
        """Return the items of a key that is present."""
        at = self.keys.searchsorted(key)
        return self.order[self.starts[at] : self.starts[at] + self.counts[at]]

    def total(self, values: Ints) -> Ints:
        """Add up the items' values, by group."""
        return totals(self.group, values, len(self.keys))


def in_unit(keys: Ints, ranks: Ints, unit: int | None) -> Ints:
    """Return keys that are equal only within a unit of `unit` ranks. None is everywhere.

    With units of 2, one key on ranks 0, 1 and 2 stays equal on ranks 0 and 1, and differs on 2.
    """
    return keys if unit is None else (keys << 31) + ranks // unit


def share_start(total: int, parts: int, index: int) -> int:
    """Return where share `index` starts when `total` is cut as evenly as it can be.

    >>> [share_start(10, 4, index) for index in range(5)]
    [0, 3, 6, 8, 10]
    """
    return index * (total // parts) + min(index, total % parts)


def shares(total: Ints, parts: Ints | int, index: Ints) -> Ints:
    """Return the lengths of the shares that `share_start` cuts."""
    return total // parts + (index < total % parts)

"""Routing for an all_reduce: each member reduces one share of the shard, then hands it out."""

import numpy as np

from placements import Layout
from placements.spans import group_size, split_positions
from planner.steps.inference import Action
from planner.steps.routing import Grouping, Load, Message, Routing, in_unit, share_start, shares


def busiest_in_all_reduce(shard: int, members: int) -> int:
    """Return the elements that the member with the largest share sends.

    It sends all but its share to be reduced, and then its reduced share to each other member.
    Of 10 elements over 4 members, that is 7 and then 3 times 3.

    >>> busiest_in_all_reduce(10, 4)
    16
    """
    return shard + (members - 2) * -(-shard // members)


class AllReduce(Routing):
    """The messages here are those of the reduce-scatter. The all-gather sends each one back."""

    def __init__(
        self, before: Layout, after: Layout, tiers: tuple[int, ...], action: Action
    ) -> None:
        super().__init__(before, after, tiers)
        self._group, self._member = split_positions(before.mesh.size, action.over)
        self._groups = Grouping(self._group, self._member)
        self._members = group_size(action.over)

    def _shares(self, rank: int) -> tuple[int, list[int], list[int]]:
        """Return a rank's index in its group, the group's ranks, and where their shares start."""
        position = self.before.mesh.position_of(rank)
        ranks = self.old.ranks[self._groups.members(self._group[position])].tolist()
        size = int(self.old.size[position])
        cuts = [share_start(size, len(ranks), index) for index in range(len(ranks) + 1)]
        return int(self._member[position]), ranks, cuts

    def incoming(self, rank: int) -> list[Message]:
        me, ranks, cuts = self._shares(rank)
        start, stop = cuts[me : me + 2]
        return [Message(peer, rank, start, stop, i) for i, peer in enumerate(ranks) if start < stop]

    def outgoing(self, rank: int) -> list[Message]:
        me, ranks, cuts = self._shares(rank)
        return [
            Message(rank, peer, start, stop, me)
            for peer, start, stop in zip(ranks, cuts, cuts[1:])
            if peer != rank and start < stop
        ]

    def loads(self) -> list[Load]:
        own = shares(self.old.size.astype(self.exact), self._members, self._member)
        inner = np.zeros_like(own)
        loads = []
        for unit in (*self.tiers, None):
            near = Grouping(in_unit(self._group, self.old.ranks, unit), self._member)
            # To each other member in its unit, a rank sends that member's share and later its own.
            # The total of the unit's shares has its own once already, hence the 2.
            within = near.total(own)[near.group] + (near.counts[near.group] - 2) * own
            loads.append(Load(within - inner, within - inner))
            inner = within
        return loads

    def peers(self) -> int:
        return self._members - 1

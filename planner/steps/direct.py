"""Routing for steps that send each piece straight to the ranks that need it."""

from collections.abc import Iterator

import numpy as np

from placements import Layout
from placements.holdings import Overlaps, index_along, overlap_table
from placements.mesh import Ints
from placements.spans import axis_spans, group_size, split_positions
from placements.split import merged
from planner.steps.dim_by_dim import replica_spans
from planner.steps.inference import Action
from planner.steps.routing import Grouping, Load, Message, Routing, in_unit, share_start, shares

_PAIRS_AT_ONCE = 2**20


class Direct(Routing):
    """An all_gather, reduce_scatter or all_to_all, and the base of an exchange.

    Ranks trade only within a family, which in a collective is the group. A source is one array
    that ranks hold before the step. In a collective each rank is a source of its own. Where a
    source has several holders, all the pieces wanted from it are laid end to end, and the holders
    send equal shares of that line.
    """

    def __init__(
        self, before: Layout, after: Layout, tiers: tuple[int, ...], action: Action
    ) -> None:
        super().__init__(before, after, tiers)
        group, member = split_positions(before.mesh.size, action.over)
        members = group_size(action.over)
        self._overlap = Overlaps(self.old, self.new)
        self._operands = members if action.op else 1
        self._operand = np.zeros_like(member) if action.op is None else member
        self._members = members
        self._old_family, self._new_family, self._source, self._copies = self._families(group)
        self._holders = Grouping(self._source, self.old.ranks)
        self._senders = Grouping(self._old_family[self._holders.first], self._holders.keys)
        self._receivers = Grouping(self._new_family, self.new.ranks)

    def _families(self, group: Ints) -> tuple[Ints, Ints, Ints, int]:
        """Return each old and new position's family, each old one's source, and the copies.

        The copies are how many ranks want each element of a source.
        """
        return group, group, np.arange(len(group)), self.new.replicas // self.old.replicas

    def _from_source(self, position: int, only: int | None = None) -> Iterator[Message]:
        """Yield the messages that carry the array at `position`, to all ranks or to `only`.

        Receivers are served tier by tier. Say ranks 0 and 2 hold the array, ranks 1, 3 and 4 want
        it, and a node has 2 ranks. First 0 serves 1 and 2 serves 3, inside their nodes. Rank 4 has
        no holder in its node, so it waits for the last tier, where 0 and 2 each send it half.
        """
        holders = self.old.ranks[self._holders.members(self._source[position])]
        wanting = self._receivers.members(self._old_family[position])
        sizes = self._overlap(np.full(len(wanting), position), wanting).astype(self.exact)
        receivers = self.new.ranks[wanting]
        waiting = (sizes > 0) & ~np.isin(receivers, holders)
        operand = int(self._operand[position])
        for tier in (*self.tiers, 2**31):
            units = holders // tier
            for unit in merged(units).tolist() if only is None else {only // tier}:
                near = holders[units == unit].tolist()
                line = waiting & (receivers // tier == unit)
                if near and line.any():
                    yield from _deal(near, receivers[line], sizes[line], operand, only)
            waiting &= ~np.isin(receivers // tier, units)

    def messages(self) -> Iterator[Message]:
        for position in self._holders.first.tolist():
            yield from self._from_source(position)

    def outgoing(self, rank: int) -> list[Message]:
        position = self.before.mesh.position_of(rank)
        return [message for message in self._from_source(position) if message.sender == rank]

    def incoming(self, rank: int) -> list[Message]:
        position = self.after.mesh.position_of(rank)
        sources = self._senders.members(self._new_family[position])
        first = self._holders.first[sources]
        sizes = self._overlap(first, np.full(len(first), position))
        own = self._source[self.before.mesh.position_of(rank)] if rank in self.before.mesh else -1
        found = []
        for holder, size in zip(first[sizes > 0].tolist(), sizes[sizes > 0].tolist()):
            operand = int(self._operand[holder])
            if self._source[holder] == own:
                found.append(Message(rank, rank, 0, size, operand))
            elif self._holders.counts[0] == 1:
                found.append(Message(int(self.old.ranks[holder]), rank, 0, size, operand))
            else:
                found.extend(self._from_source(holder, rank))
        return found

    def _met_within(self, unit: int, holders: Grouping) -> tuple[Ints, Ints]:
        """Count the elements that need not leave a unit of `unit` consecutive ranks.

        `holders` groups the old positions by source and unit. The first result has, for each such
        group, how much of its source the unit's ranks want. The second has, for each new position,
        how much of what it wants is held in its unit. In an all_gather of 4 shards of 10 elements
        over nodes of 2 ranks, all of both are 20: a rank's own shard counts.
        """
        receivers = Grouping(in_unit(self._new_family, self.new.ranks, unit), self.new.ranks)
        first = holders.first
        starts, counts = receivers.find(in_unit(self._old_family, self.old.ranks, unit)[first])
        wanted = np.zeros(len(first), self.exact)
        found = np.zeros(self.after.mesh.size, self.exact)
        # There may be ranks squared pairs of a source and a receiver, so take a batch at a time.
        batch = max(1, _PAIRS_AT_ONCE // max(1, int(counts.max())))
        for begin in range(0, len(first), batch):
            some = counts[begin : begin + batch]
            source = np.repeat(np.arange(begin, begin + len(some)), some)
            offset = np.arange(len(source)) - np.repeat(np.cumsum(some) - some, some)
            receiver = receivers.order[starts[source] + offset]
            shared = self._overlap(first[source], receiver).astype(self.exact)
            np.add.at(wanted, source, shared)
            np.add.at(found, receiver, shared)
        return wanted, found

    def loads(self) -> list[Load]:
        """Widen the unit from one rank to all. What each widening newly meets is that tier's load.

        In an all_gather of 4 shards of 10 elements over nodes of 2 ranks, a rank finds 10 in
        itself, 20 in its node and 40 in all. So it receives 10 inside its node and 20 from outside.
        """
        inner = Grouping(in_unit(self._source, self.old.ranks, 1), self.old.ranks)
        served, have = self._met_within(1, inner)
        loads = []
        for unit in (*self.tiers, None):
            if unit is None:
                holders = self._holders
                wanted = self.old.size[holders.first].astype(self.exact) * self._copies
                found = self.new.size.astype(self.exact) * self._operands
            else:
                holders = Grouping(in_unit(self._source, self.old.ranks, unit), self.old.ranks)
                wanted, found = self._met_within(unit, holders)
            line = wanted.copy()
            np.subtract.at(line, holders.group[inner.first], served)
            sent = shares(line[holders.group], holders.counts[holders.group], holders.index)
            loads.append(Load(sent, found - have))
            inner, served, have = holders, wanted, found
        return loads

    def peers(self) -> int:
        return self._members - 1


class Exchange(Direct):
    """Every piece goes straight from its holders to the ranks that want it, on any two meshes.

    Replicas of a shard are one source. A family is the ranks that hold the same addend of the
    Partial axes that stay, so without such axes all ranks are one family.
    """

    def _families(self, group: Ints) -> tuple[Ints, Ints, Ints, int]:
        old, after = self.old, self.after
        kept = axis_spans(after.mesh, after.partial_status)
        return (
            split_positions(self.before.mesh.size, kept)[1],
            index_along(after.mesh, after.partial_status),
            old.block * old.addends + old.addend,
            self.new.replicas,
        )

    def peers(self) -> int:
        return exchange_peers(self.before, self.after, self._operands)


def exchange_peers(before: Layout, after: Layout, operands: int) -> int:
    """Multiply, over the dims, the most blocks of one side that a block of the other meets.

    From 4 blocks of rows to 2 blocks of columns, an old shard meets 2 new ones and a new shard
    meets 4 old ones, so this is 4. Replicas of the source divide its receivers among them.
    """
    holders, receivers = (group_size(replica_spans(side)) for side in (before, after))
    senders = operands
    for old, new in zip(before.dim_splits, after.dim_splits):
        if old.cuts or new.cuts or not old.length:
            met_by_old, met_by_new = overlap_table(old, new).most_met
            receivers, senders = receivers * met_by_old, senders * met_by_new
    return max(-(-receivers // holders), senders, -(-holders // receivers) if receivers else 0)


def _deal(
    holders: list[int], receivers: Ints, sizes: Ints, operand: int, only: int | None
) -> Iterator[Message]:
    """Lay the receivers' pieces end to end, and give each holder an equal share to send.

    Ranks 5, 6 and 7 want 4 elements each, and ranks 0 and 1 hold them. The line of 12 is cut at 6:

        0 sends   5 its elements 0 to 4, and 6 its elements 0 to 2
        1 sends   6 its elements 2 to 4, and 7 its elements 0 to 4
    """
    ends = np.cumsum(sizes)
    cuts = [share_start(int(ends[-1]), len(holders), i) for i in range(len(holders) + 1)]
    chosen = slice(None) if only is None else receivers == only
    at = 0
    for receiver, size, end in zip(
        *(column[chosen].tolist() for column in (receivers, sizes, ends))
    ):
        begin = done = end - size
        while done < end:
            while cuts[at + 1] <= done:
                at += 1
            stop = min(end, cuts[at + 1])
            yield Message(holders[at], receiver, done - begin, stop - begin, operand)
            done = stop

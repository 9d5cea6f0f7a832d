"""Choose a sender for every byte that a rank lacks.

A rank receives exactly what it lacks, so the only choice is who sends it. The sends happen in up
to three phases, one after the other:

    direct    ranks that hold bytes at the start send them to ranks that want them
    relay     a rank passes on what it has just received, to other nodes that want it
    in-node   the one rank of a node that has received some bytes passes them to its neighbours

Say that rank 0 holds 90 bytes, and ranks 1, 2 and 3 want them. With direct sends alone, rank 0
sends 270 bytes. With relays it sends 30 to each, and each passes its 30 to the other two, so no
rank sends more than 90.

Without a topology every rank is a node of its own, and the third phase is empty.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.mesh import Ints
from placements.split import totals
from planner.model.sync.balance import balanced_shares, cut_into_parts
from planner.model.sync.flows import Flows, check_deliveries
from planner.model.sync.rank_sets import ByNode, distinct, repeat_indices
from planner.steps.routing import shares


class ByteRanges(NamedTuple):
    """A table whose rows say that bytes `start` to `stop` of `flow` go from `sender` to `receiver`.

    While routing is under way, `sender` and `receiver` may be numbers of sets of seats: any one of
    the senders, and all of the receivers. In a finished route both are single seats.
    """

    flow: Ints
    start: Ints
    stop: Ints
    sender: Ints
    receiver: Ints

    @property
    def length(self) -> Ints:
        """The bytes in each range."""
        return self.stop - self.start

    def at(self, which: NDArray[np.int64] | NDArray[np.bool_]) -> ByteRanges:
        """Return some of the rows, by index or by mask."""
        return ByteRanges(*(column[which] for column in self))

    def then(self, other: ByteRanges) -> ByteRanges:
        """Return these rows, followed by those of another table."""
        return ByteRanges(*map(np.concatenate, zip(self, other)))


class Router:
    """Routes flows so that no byte enters a node of `unit` ranks twice.

    A receiver is *near* if a holder shares its node, and then gets the bytes from such a holder.
    The others are *far*, and `routes` chooses between direct sends and relays for them. `base` is
    the bytes that each seat sends for other reasons, which the balance takes into account.
    """

    def __init__(self, flows: Flows, unit: int, base: Ints) -> None:
        self._flows, self._sets, self._base = flows, flows.sets, base
        self._nodes = ByNode(flows.sets, flows.ranks // unit)
        every = np.arange(len(flows.length))
        whole = ByteRanges(every, 0 * every, flows.length, flows.holders, flows.targets)
        flow, seat = flows.deliveries
        group = self._nodes.group_on_node_of(flows.holders[flow], seat)
        near = group >= 0
        used, index = distinct(group[near])
        neighbours = self._sets.number(map(self._nodes.group, used.tolist()))[index]
        local = whole.at(flow[near])._replace(sender=neighbours, receiver=seat[near])
        self._near = self._from_holders(local, base)
        far = whole.at(distinct(flow[~near])[0])
        self._far, self._in_node = self._striped(far) if unit > 1 else (far, far.at(every[:0]))

    def _is_far(self, flow: Ints, seat: Ints) -> NDArray[np.bool_]:
        return self._nodes.group_on_node_of(self._flows.holders[flow], seat) < 0

    def _far_receivers(self, ranges: ByteRanges) -> tuple[Ints, Ints]:
        """For each far receiver of each range, return the row and its slot in the rank sets."""
        check_deliveries(int(self._sets.sizes(ranges.receiver).sum()))
        index, slot = self._sets.slots(ranges.receiver)
        far = self._is_far(ranges.flow[index], self._sets.seats[slot])
        return index[far], slot[far]

    def _cut(self, ranges: ByteRanges, weight: Ints | int, parts: Ints) -> tuple[ByteRanges, Ints]:
        """Lay ranges end to end and cut them into parts. Return the new ranges, and their parts.

        Each byte counts `weight` times towards a part, as when it must be sent to that many ranks.
        Cuts are rounded down to whole elements. A range 0:40 of float32, cut into parts of 22 and
        18 with weight 1, becomes 0:20 in part 0 and 20:40 in part 1.
        """
        job, part, start, stop = cut_into_parts(ranges.length * weight, parts)
        cut = ranges.at(job)
        itemsize = self._flows.itemsize[cut.flow]
        step: Ints = itemsize * (weight if isinstance(weight, int) else weight[job])
        start, stop = np.stack([start, stop]) // step * itemsize + cut.start
        return cut._replace(start=start, stop=stop).at(start < stop), part[start < stop]

    def _amounts(self, sets: Ints, work: Ints) -> tuple[Ints, Ints]:
        """Return the distinct sets, and the total work of each."""
        which, index = distinct(sets)
        return which, totals(index, work, len(which))

    def _from_holders(self, ranges: ByteRanges, base: Ints) -> ByteRanges:
        """Replace each set of senders by single seats, cutting ranges so that loads are level.

        Ranges are sorted by receiver first, so that a receiver hears from few senders. If {0, 1}
        owe 10 bytes each to ranks 2 and 3, then 0 sends all 10 to 2, and 1 sends all 10 to 3.
        """
        ranges = ranges.at(np.lexsort((ranges.receiver, ranges.sender)))
        which, amounts = self._amounts(ranges.sender, ranges.length)
        cut, part = self._cut(ranges, 1, balanced_shares(self._sets, which, amounts, base)[0])
        return cut._replace(sender=self._sets.members(which)[1][part])

    def _striped(self, ranges: ByteRanges) -> tuple[ByteRanges, ByteRanges]:
        """Split ranges into stripes, so that each byte enters a node once and all its ranks help.

        Say that two nodes, of ranks {2, 3} and {4, 5}, want the same 100 bytes. Bytes 0:50 are one
        stripe, which goes to ranks 2 and 4. Bytes 50:100 are another, which goes to 3 and 5. These
        ranks are the stripe's gateways. In the in-node phase, 2 and 3 swap halves, as do 4 and 5.

        There are as many stripes as the fullest node has targets. On a node with fewer, a rank is
        the gateway of several. Return the stripes, addressed to their gateways, and the in-node
        phase.
        """
        nodes, sets = self._nodes, self._sets
        ranges = ranges.at(np.argsort(ranges.receiver, kind="stable"))
        which, amounts = self._amounts(ranges.receiver, ranges.length)
        widths, gateways = [], []
        for number in which.tolist():
            groups = distinct(nodes.group_of_slot[sets.starts[number] : sets.starts[number + 1]])[0]
            widths.append(int(nodes.sizes[groups].max()))
            places = np.arange(widths[-1])[:, None] % nodes.sizes[groups]
            gateways += nodes.seats[nodes.starts[groups] + places].tolist()
        width = np.array(widths, np.int64)
        index, stripe = repeat_indices(width)
        cut, part = self._cut(ranges, 1, shares(amounts[index], width[index], stripe))
        byte_range, slot = self._far_receivers(cut)
        group = nodes.group_of_slot[slot]
        gateway = nodes.seats[nodes.starts[group] + stripe[part[byte_range]] % nodes.sizes[group]]
        passed = cut.at(byte_range)._replace(sender=gateway, receiver=nodes.seats[slot])
        stripes = cut._replace(receiver=sets.number(gateways)[part])
        return stripes, passed.at(passed.sender != passed.receiver)

    def _to_each(self, ranges: ByteRanges) -> ByteRanges:
        """Replace each range that goes to a set by one range for each far member of the set."""
        index, slot = self._far_receivers(ranges)
        return ranges.at(index)._replace(receiver=self._sets.seats[slot])

    def _without_holders(self, ranges: ByteRanges) -> ByteRanges:
        """Narrow each set of receivers to its far members."""
        index, slot = self._far_receivers(ranges)
        rows = np.split(self._sets.seats[slot], np.flatnonzero(np.diff(index)) + 1)
        receiver = ranges.receiver.copy()
        receiver[distinct(index)[0]] = self._sets.number(row.tolist() for row in rows if len(row))
        return ranges._replace(receiver=receiver)

    def routes(
        self, relayed: NDArray[np.float64], *, exact: bool = False
    ) -> tuple[ByteRanges, ByteRanges, ByteRanges]:
        """Return the direct, relay and in-node phases, given the fraction of each flow to relay.

        With a fraction of 0.25, bytes 0:75 of a range of 100 go straight to every receiver. Bytes
        75:100 are each sent to one rank, which relays them to the rest.

        Relays are picked among all the targets of a flow, even those that hold it, so that many
        flows share one set and its messages. If `exact`, only those that lack it are picked.
        """
        far = self._without_holders(self._far) if exact else self._far
        # Once one far receiver has a range, this many others still need it.
        others = np.bincount(self._far_receivers(far)[0], minlength=len(far.flow)) - 1
        itemsize = self._flows.itemsize[far.flow]
        elements = far.length // itemsize
        straight = np.minimum((elements * (1 - relayed[far.flow])).astype(np.int64), elements)
        straight = np.where((others > 0) & (relayed[far.flow] > 0), straight, elements)
        middle = np.add(far.start, straight * itemsize)
        direct = self._to_each(far._replace(stop=middle).at(middle > far.start))
        chosen = np.flatnonzero(middle < far.stop)
        chosen = chosen[np.argsort(far.receiver[chosen], kind="stable")]
        first, onward = self._relays(far._replace(start=middle).at(chosen), others[chosen], direct)
        busy = self._base + totals(onward.sender, onward.length, len(self._base))
        return self._from_holders(direct.then(first), busy).then(self._near), onward, self._in_node

    def _relays(
        self, ranges: ByteRanges, others: Ints, direct: ByteRanges
    ) -> tuple[ByteRanges, ByteRanges]:
        """Pick the ranks that relay each range. Return the sends to them, and the sends from them.

        `others` is how many copies of each range its relay must send. The holders' own work, which
        includes `direct`, is balanced at the same time, as a rank may be both holder and relay.
        For 90 bytes that {1, 2, 3} want, `others` is 2, and each of the three relays 30 bytes.
        """
        once = direct.then(ranges)
        holders = self._amounts(once.sender, once.length)
        targets = self._amounts(ranges.receiver, ranges.length * others)
        which, amounts = map(np.concatenate, zip(targets, holders))
        seats = self._sets.members(targets[0])[1]
        parts = balanced_shares(self._sets, which, amounts, self._base)[0][: len(seats)]
        cut, part = self._cut(ranges, others, parts)
        relay = seats[part]
        onward = self._to_each(cut._replace(sender=relay))
        # A relay that is not far gets the bytes on its own node, if it lacks them at all.
        first = cut._replace(receiver=relay).at(self._is_far(cut.flow, relay))
        return first, onward.at(onward.sender != onward.receiver)

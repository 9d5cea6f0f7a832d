"""Choose a sender for every byte that a rank lacks.

A rank receives exactly what it lacks, so only the senders are open. There are up to three phases:

    direct    holders send to receivers
    relay     a receiver passes what it got to the other nodes that want it
    in-node   a node's one receiver of a stretch passes it to its neighbours

Without a topology every rank is a node of its own, and the third phase is empty.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.mesh import Ints
from placements.split import totals
from planner.model.sync.balance import divide, quotas
from planner.model.sync.flows import Flows, check_deliveries
from planner.model.sync.sets import ByNode, distinct, spread
from planner.steps.routing import shares


class Stretches(NamedTuple):
    """Bytes `start` to `stop` of some flows, each going from `sender` to `receiver`.

    Both are seats once they are chosen. Until then each is the number of a set of seats.
    """

    flow: Ints
    start: Ints
    stop: Ints
    sender: Ints
    receiver: Ints

    @property
    def length(self) -> Ints:
        """The bytes of each stretch."""
        return self.stop - self.start

    def at(self, which: NDArray[np.int64] | NDArray[np.bool_]) -> Stretches:
        """Return some of the stretches, by index or by mask."""
        return Stretches(*(column[which] for column in self))

    def then(self, other: Stretches) -> Stretches:
        """Return these stretches and some more."""
        return Stretches(*map(np.concatenate, zip(self, other)))


class Router:
    """Routes flows so that no byte enters a node of `unit` ranks twice.

    `base` is what each seat sends anyway.
    """

    def __init__(self, flows: Flows, unit: int, base: Ints) -> None:
        self._flows, self._sets, self._base = flows, flows.sets, base
        self._nodes = ByNode(flows.sets, flows.ranks // unit)
        every = np.arange(len(flows.length))
        whole = Stretches(every, 0 * every, flows.length, flows.holders, flows.wanters)
        flow, seat = flows.needs
        group = self._nodes.beside(flows.holders[flow], seat)
        near = group >= 0
        used, index = distinct(group[near])
        neighbours = self._sets.number(map(self._nodes.group, used.tolist()))[index]
        local = whole.at(flow[near])._replace(sender=neighbours, receiver=seat[near])
        self._near = self._from_holders(local, base)
        far = whole.at(distinct(flow[~near])[0])
        self._far, self._in_node = self._lanes(far) if unit > 1 else (far, far.at(every[:0]))

    def _is_far(self, flow: Ints, seat: Ints) -> NDArray[np.bool_]:
        return self._nodes.beside(self._flows.holders[flow], seat) < 0

    def _expanded(self, stretches: Stretches) -> tuple[Ints, Ints]:
        """Return the stretch and the slot of each receiver on a node that has no holder."""
        check_deliveries(int(self._sets.sizes(stretches.receiver).sum()))
        index, slot = self._sets.slots(stretches.receiver)
        far = self._is_far(stretches.flow[index], self._sets.seats[slot])
        return index[far], slot[far]

    def _cut(self, stretches: Stretches, weight: Ints | int, parts: Ints) -> tuple[Stretches, Ints]:
        """Cut stretches, laid end to end, into parts. Also return each new stretch's part."""
        job, part, start, stop = divide(stretches.length * weight, parts)
        cut = stretches.at(job)
        itemsize = self._flows.itemsize[cut.flow]
        step: Ints = itemsize * (weight if isinstance(weight, int) else weight[job])
        start, stop = np.stack([start, stop]) // step * itemsize + cut.start
        return cut._replace(start=start, stop=stop).at(start < stop), part[start < stop]

    def _amounts(self, sets: Ints, work: Ints) -> tuple[Ints, Ints]:
        which, index = distinct(sets)
        return which, totals(index, work, len(which))

    def _from_holders(self, stretches: Stretches, base: Ints) -> Stretches:
        """Pick senders from their sets. A receiver's stretches stay together, so it has few."""
        stretches = stretches.at(np.lexsort((stretches.receiver, stretches.sender)))
        which, amounts = self._amounts(stretches.sender, stretches.length)
        cut, part = self._cut(stretches, 1, quotas(self._sets, which, amounts, base)[0])
        return cut._replace(sender=self._sets.members(which)[1][part])

    def _lanes(self, stretches: Stretches) -> tuple[Stretches, Stretches]:
        """Cut what a set wants into lanes, each with one receiver a node, who passes it on.

        Return the lanes' stretches, and the in-node phase.
        """
        nodes, sets = self._nodes, self._sets
        stretches = stretches.at(np.argsort(stretches.receiver, kind="stable"))
        which, amounts = self._amounts(stretches.receiver, stretches.length)
        widths, gateways = [], []
        for number in which.tolist():
            groups = distinct(nodes.group_of_slot[sets.starts[number] : sets.starts[number + 1]])[0]
            widths.append(int(nodes.sizes[groups].max()))
            places = np.arange(widths[-1])[:, None] % nodes.sizes[groups]
            gateways += nodes.seats[nodes.starts[groups] + places].tolist()
        width = np.array(widths, np.int64)
        index, lane = spread(width)
        cut, part = self._cut(stretches, 1, shares(amounts[index], width[index], lane))
        stretch, slot = self._expanded(cut)
        group = nodes.group_of_slot[slot]
        gateway = nodes.seats[nodes.starts[group] + lane[part[stretch]] % nodes.sizes[group]]
        passed = cut.at(stretch)._replace(sender=gateway, receiver=nodes.seats[slot])
        lanes = cut._replace(receiver=sets.number(gateways)[part])
        return lanes, passed.at(passed.sender != passed.receiver)

    def _to_each(self, stretches: Stretches) -> Stretches:
        index, slot = self._expanded(stretches)
        return stretches.at(index)._replace(receiver=self._sets.seats[slot])

    def _only_needers(self, stretches: Stretches) -> Stretches:
        index, slot = self._expanded(stretches)
        rows = np.split(self._sets.seats[slot], np.flatnonzero(np.diff(index)) + 1)
        receiver = stretches.receiver.copy()
        receiver[distinct(index)[0]] = self._sets.number(row.tolist() for row in rows if len(row))
        return stretches._replace(receiver=receiver)

    def routes(
        self, relayed: NDArray[np.float64], *, exact: bool = False
    ) -> tuple[Stretches, Stretches, Stretches]:
        """Return the three phases, where `relayed` is the fraction of each flow to relay.

        Relays are picked among all who want a flow, so that many flows share one set and its
        messages. If `exact`, they are picked only among those who lack it.
        """
        far = self._only_needers(self._far) if exact else self._far
        others = np.bincount(self._expanded(far)[0], minlength=len(far.flow)) - 1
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
        self, stretches: Stretches, others: Ints, direct: Stretches
    ) -> tuple[Stretches, Stretches]:
        """Pick who passes each stretch on. Return its way to that rank, and its ways onward."""
        once = direct.then(stretches)
        holders = self._amounts(once.sender, once.length)
        wanters = self._amounts(stretches.receiver, stretches.length * others)
        which, amounts = map(np.concatenate, zip(wanters, holders))
        seats = self._sets.members(wanters[0])[1]
        parts = quotas(self._sets, which, amounts, self._base)[0][: len(seats)]
        cut, part = self._cut(stretches, others, parts)
        relay = seats[part]
        onward = self._to_each(cut._replace(sender=relay))
        first = cut._replace(receiver=relay).at(self._is_far(cut.flow, relay))
        return first, onward.at(onward.sender != onward.receiver)

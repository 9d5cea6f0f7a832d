"""Pack all that one rank sends another in a phase into buckets, one message for each round."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from placements.mesh import Ints
from placements.split import totals
from planner.cost.algorithms import Loads
from planner.cost.estimate import busiest_links, ticks
from planner.cost.topology import Topology
from planner.model.sync.flows import Flows, TensorPart
from planner.model.sync.rank_sets import distinct
from planner.model.sync.routes import ByteRanges

LEAST_MESSAGE = 2**20  # cutting a link's bytes finer than this mostly adds latency


class Message(NamedTuple):
    """One bucket: its pieces lie end to end, each in row-major order.

    The sender reads the pieces from its source shards. If the message is `relayed`, it has received
    them in an earlier phase, and reads them from its target shards.
    """

    round: int
    sender: int
    receiver: int
    relayed: bool
    nbytes: int
    pieces: tuple[TensorPart, ...]


class Links(NamedTuple):
    """The bytes from one seat to another, for each pair that has any."""

    sender: Ints
    receiver: Ints
    nbytes: Ints

    @staticmethod
    def added(parts: Sequence[tuple[Ints, Ints, Ints]]) -> Links:
        """Add up (sender, receiver, bytes) columns by pair."""
        nothing = (np.zeros(0, np.int64),) * 3
        sender, receiver, nbytes = map(np.concatenate, zip(nothing, *parts))
        pairs, index = distinct((sender << 31) + receiver)
        return Links(pairs >> 31, pairs & (2**31 - 1), totals(index, nbytes, len(pairs)))

    def by_level(self, ranks: Ints, units: Sequence[int]) -> Loads:
        """Return the most bytes, either way, on one link of each level of a topology."""
        # Level 0 is inside a node. Each kind of unit that the bytes must leave adds one.
        level = np.zeros(len(self.nbytes), np.int64)
        for unit in units:
            level += ranks[self.sender] // unit != ranks[self.receiver] // unit
        found = []
        for seat in (self.sender, self.receiver):
            loads = totals(level * len(ranks) + seat, self.nbytes, (len(units) + 1) * len(ranks))
            found.append(busiest_links(list(loads.reshape(-1, len(ranks))), ranks, units))
        return found[0].or_more(found[1])


class Phase:
    """Byte ranges that may all travel at once, because none waits for another.

    They go in one round unless `fit` finds that this needs too much scratch. Each round then
    carries the same fraction of every link's bytes, so it is as well balanced as the whole phase.
    """

    def __init__(self, flows: Flows, ranges: ByteRanges, relayed: bool) -> None:
        self._flows, self._ranges, self.relayed = flows, ranges, relayed
        links = self.links = Links.added([(ranges.sender, ranges.receiver, ranges.length)])
        count = len(flows.ranks)
        self.sent = totals(links.sender, links.nbytes, count)
        self.received = totals(links.receiver, links.nbytes, count)
        self.alignment = int(flows.itemsize.max())
        self._bucket = self._aligned(links.nbytes)

    def _aligned(self, nbytes: Ints) -> Ints:
        return -(-nbytes // self.alignment) * self.alignment

    def _both_ways(self, values: Ints) -> Ints:
        """Given a value for each link, return the sum over the links into and out of each seat."""
        count, links = len(self.sent), self.links
        return totals(links.sender, values, count) + totals(links.receiver, values, count)

    @property
    def least_scratch(self) -> int:
        """The scratch for rounds that carry one element on every link."""
        return int(self._both_ways(np.ones_like(self._bucket)).max()) * self.alignment

    def fit(self, limit: int) -> None:
        """Choose bucket sizes so that a rank's messages of one round fit in `limit`.

        If a rank sends 600 MiB to one peer and 200 MiB to another, a limit of 200 MiB gives four
        rounds, with buckets of 150 and 50 MiB. A link with few bytes is not cut as finely, and
        finishes early. That makes the first rounds fuller, so we add rounds until they fit.
        """
        nbytes = self.links.nbytes
        least = min(LEAST_MESSAGE, limit // self.least_scratch // 4 * self.alignment)
        rounds = -(-int(self.scratch.max()) // limit)
        while True:
            even = -(-nbytes // rounds)
            self._bucket = self._aligned(np.maximum(even, np.minimum(nbytes, least)))
            if int(self.scratch.max()) <= limit:
                return
            rounds += 1 + rounds // 16

    @property
    def scratch(self) -> Ints:
        """The bytes of each seat's messages in the first round, which is the fullest."""
        return self._both_ways(self._bucket)

    @property
    def counts(self) -> Ints:
        """The number of messages on each link."""
        return -(-self.links.nbytes // self._bucket)

    @property
    def rounds(self) -> int:
        """The number of rounds."""
        return int(self.counts.max())

    @property
    def busiest(self) -> int:
        """The most bytes that a rank sends or receives."""
        return int(max(self.sent.max(), self.received.max()))

    def ticks(self, topology: Topology) -> int:
        """Return the estimated time, with each round priced as an exchange."""
        links = self.links
        peers = max(int(np.bincount(end).max()) for end in (links.sender, links.receiver))
        loads = links.by_level(self._flows.ranks, topology.units)
        return ticks(topology, "exchange", loads, peers, self.rounds)

    def messages(self, seat: int, first_round: int) -> Iterator[list[Message]]:
        """Yield, for each round, what a seat sends and receives."""
        every, links, ranks = self._ranges, self.links, self._flows.ranks
        mine = every.at((every.sender == seat) | (every.receiver == seat))
        # Both ends of a link sort its ranges alike, so they agree on what each bucket holds.
        mine = mine.at(np.lexsort((mine.start, mine.flow)))
        by_link: dict[tuple[int, int], list[list[int]]] = {}
        for *byte_range, sender, receiver in zip(*(column.tolist() for column in mine)):
            by_link.setdefault((sender, receiver), []).append(byte_range)
        streams = []
        for at in np.flatnonzero((links.sender == seat) | (links.receiver == seat)).tolist():
            ends = int(links.sender[at]), int(links.receiver[at])
            buckets = self._buckets(by_link[ends], int(self._bucket[at]))
            streams.append((int(ranks[ends[0]]), int(ranks[ends[1]]), buckets))
        for number in range(first_round, first_round + self.rounds):
            yield [
                Message(number, sender, receiver, self.relayed, *bucket)
                for sender, receiver, buckets in streams
                if (bucket := next(buckets, None))
            ]

    def _buckets(
        self, ranges: list[list[int]], size: int
    ) -> Iterator[tuple[int, tuple[TensorPart, ...]]]:
        """Fill buckets of `size` bytes from (flow, start, stop) ranges. Yield (bytes, pieces).

        With a size of 8, ranges of 12 and 6 bytes give three buckets: 8 bytes of the first range,
        then its last 4 with 4 of the second, and then the last 2.
        """
        pieces: list[TensorPart] = []
        filled = 0
        for flow, start, stop in ranges:
            while start < stop:
                taken = min(stop - start, size - filled)
                pieces += self._flows.pieces(flow, start, start + taken)
                start, filled = start + taken, filled + taken
                if filled == size:
                    yield filled, tuple(pieces)
                    pieces, filled = [], 0
        if filled:
            yield filled, tuple(pieces)

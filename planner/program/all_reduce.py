"""Write an all_reduce as two trades: each member reduces one share, and then hands it out.

Three members hold the addends a, b and c, each cut into the shares 0, 1 and 2:

                member 0    member 1    member 2
    before      a0 a1 a2    b0 b1 b2    c0 c1 c2
    reduced     s0 .  .     .  s1 .     .  .  s2      where s0 = a0 + b0 + c0
    after       s0 s1 s2    s0 s1 s2    s0 s1 s2
"""

from __future__ import annotations

import itertools

from placements.reductions import working_dtype
from placements.regions import Region, flat_range, region_size
from planner.program.instructions import Sizes
from planner.program.trading import Segment, Sharing, Trader, Turn
from planner.program.views import Holder
from planner.steps.step import Step

BOTH_ADD_BYTES = 2**23  # a larger shard is not in cache, and twice the sums then take longer


def all_reduce(
    trader: Trader,
    old: Holder,
    new: Holder,
    shares: dict[int, Region],
    op: str | None,
    shared: tuple[Sharing | None, Sharing | None] = (None, None),
) -> None:
    """Write an all_reduce of flat arrays. `shares` has each member's share, in addend order."""
    writer = trader.writer
    mine, mark = shares[writer.rank], writer.staged
    outgoing = [Segment.whole(*item) for item in shares.items() if item[0] != writer.rank]
    incoming = [Segment.whole(member, mine, operand) for operand, member in enumerate(shares)]
    outgoing, incoming = (
        [segment for segment in segments if segment.stop] for segments in (outgoing, incoming)
    )
    trader.trade(old, new, outgoing, incoming, op, sharing=shared[0])
    writer.staged = mark
    trader.gather(new, new, shares, shared[1])


class AllReduceWriter:
    """One rank's part in an all_reduce step of a plan, round after round.

    `members` are in coordinate order. `group` is the library's order, if it carries the trades.
    """

    def __init__(self, step: Step, members: Sizes, group: Sizes | None) -> None:
        self._step, self._members, self._group = step, members, group
        self._done = 0  # elements that earlier rounds have reduced

    def write(self, turn: Turn) -> None:
        """Add the instructions of the next round."""
        if not (size := region_size(turn.has)):
            return
        shares, sharing = self._shares(size), turn.old_shared
        if sharing is None or not sharing.host.has_all(self._members):
            self._flattened(turn, shares)
        elif self._should_both_add(turn):
            self._both_add(turn)
        else:
            self._in_boxes(turn, shares)

    def _shares(self, size: int) -> dict[int, Region]:
        """Share out this round's elements, so that all rounds add up to the plan's even shares.

        With 3 members, a first round of 4 elements is cut 2, 1, 1, and a second 1, 2, 1.
        """
        count, done = len(self._members), self._done
        self._done += size
        lengths = {
            member: (done + size + count - 1 - index) // count - (done + count - 1 - index) // count
            for index, member in enumerate(self._members)
        }
        order = self._group or self._members
        stops = dict(zip(order, itertools.accumulate([lengths[member] for member in order])))
        return {m: (((stops[m] - length, stops[m]),),) for m, length in lengths.items()}

    def _flattened(self, turn: Turn, shares: dict[int, Region]) -> None:
        """Work on the shard as one flat array, so that a share is one message."""
        writer, shard = turn.writer, turn.has
        source, result, gathered = turn.old.flat(shard), turn.new.flat(shard), turn.new
        if result is None:
            gathered, result = writer.stage_piece(shard)
        old = new = Holder.line(result)
        if source is None:
            writer.copy(shard, gathered, turn.old)
        else:
            old = Holder.line(source)
        shared = _as_lines(shard, turn.old_shared, turn.new_shared)
        all_reduce(turn.trader, old, new, shares, self._step.reduce, shared)
        writer.copy(shard, turn.new, gathered)

    def _in_boxes(self, turn: Turn, shares: dict[int, Region]) -> None:
        """Inside one host, read each share as a few boxes, so that no shard is flattened."""
        rank, trade, mark = turn.writer.rank, turn.trader.trade, turn.writer.staged
        boxes = {member: list(flat_range(turn.has, *run)) for member, ((run,),) in shares.items()}
        others = [Segment.whole(to, box) for to in boxes if to != rank for box in boxes[to]]
        own = [Segment.whole(of, box, at) for at, of in enumerate(boxes) for box in boxes[rank]]
        trade(turn.old, turn.new, others, own, self._step.reduce, sharing=turn.old_shared)
        turn.writer.staged = mark
        reduced = [
            Segment.whole(segment.peer, segment.piece) for segment in own if segment.peer != rank
        ]
        trade(turn.new, turn.new, reduced, others, sharing=turn.new_shared)

    def _should_both_add(self, turn: Turn) -> bool:
        """Tell whether two ranks should each add the whole shard, which saves a wait.

        They read no more of each other than with shares. Their arrays must have no gaps, so that
        numpy takes one loop on both, and picks the same of two NaNs.
        """
        old, new, dtype = turn.old_shared, turn.new_shared, self._step.layout.dtype
        if old is None or new is None or len(self._members) != 2:
            return False
        if self._step.reduce not in ("sum", "avg") or working_dtype(dtype) != dtype:
            return False
        for member in self._members:
            before, after = old.array_of(member), new.array_of(member)
            if not (before and after and before.flat(turn.has) and after.flat(turn.has)):
                return False
            if not old.host.shares(member, before.buffer):
                return False
        return self._step.traffic_bytes <= BOTH_ADD_BYTES

    def _both_add(self, turn: Turn) -> None:
        members, op = self._members, self._step.reduce
        outgoing = [Segment.whole(to, turn.has) for to in members if to != turn.writer.rank]
        incoming = [Segment.whole(member, turn.has, at) for at, member in enumerate(members)]
        turn.trader.trade(turn.old, turn.new, outgoing, incoming, op, sharing=turn.old_shared)


def _as_lines(
    shard: Region, old: Sharing | None, new: Sharing | None
) -> tuple[Sharing | None, Sharing | None]:
    """Restate where other ranks have a shard as the flat arrays that `_flattened` makes of it.

    A rank whose input has gaps first copies it into its result. If that has gaps too, the rank
    works in staging, which no other can read.
    """
    if old is None or new is None:
        return None, None

    def line_in(sharing: Sharing, peer: int) -> Holder | None:
        holder = sharing.array_of(peer)
        flat = holder.flat(shard) if holder else None
        return None if flat is None else Holder.line(flat)

    return (
        Sharing(old.host, lambda peer: line_in(old, peer) or line_in(new, peer)),
        new._replace(array_of=lambda peer: line_in(new, peer)),
    )

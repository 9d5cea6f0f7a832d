"""Lower a plan to the program of one rank."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from placements import Layout
from placements.reductions import REDUCTIONS, has_short_range, working_dtype
from placements.regions import Region, elements_before, flat_range, intersect, region_size
from placements.spans import group_of, group_size
from planner.cost.rounds import tiles
from planner.cost.scratch import homes
from planner.plan.value import Plan
from planner.program.chunks import in_chunks
from planner.program.fills import partial_fill
from planner.program.host import Host
from planner.program.instructions import Buffer, Call, Round, Sizes, Style
from planner.program.trading import Segment, Sharing, Trader
from planner.program.views import Holder
from planner.program.writer import Writer
from planner.steps.step import Step

BOTH_ADD_BYTES = 2**23  # a larger shard is not in cache, and twice the sums then take longer

Ends = tuple[Holder | None, Holder | None]  # a rank's source and target, or None outside that mesh


class Peers(NamedTuple):
    """The other ranks of a host, and where each has the two ends of a plan."""

    host: Host
    ends_of: Callable[[int], Ends]
    target_stays: bool = True  # False if a target may be scratch, which later rounds use again


def styled(plan: Plan, style: Style, is_read: bool = False) -> Plan:
    """Return the plan as it runs in a style. Neither its traffic nor its result changes.

    `is_read` says that every rank reads the others' sources for itself.
    """
    if style.column_major:
        plan = plan.with_layouts([*map(_transposed, plan.layouts)], plan.tiling[::-1])
    return in_chunks(plan, is_read) if style.chunked else plan


def _transposed(layout: Layout) -> Layout:
    return Layout.from_splits(
        layout.mesh, layout.dtype, layout.dim_splits[::-1], layout.partial_axes
    )


def lowered(
    plan: Plan,
    rank: int,
    source: Holder | None,
    target: Holder | None,
    style: Style,
    first_step: int = 0,
    peers: Peers | None = None,
) -> Iterator[Round]:
    """Yield a rank's rounds, given its two shards. A rank outside a mesh has None for that one.

    The plan must be `styled` already. Its steps are numbered from `first_step`.
    """
    layouts, places = plan.layouts, homes(plan.steps)
    nothing: Region = ((),) * plan.src.ndim

    @functools.cache
    def shards_of(whose: int) -> tuple[list[Region], dict[str, Holder]]:
        """Return what a rank owns at each stage, and its two ends."""
        given, ends = peers.ends_of(whose) if peers and whose != rank else (source, target), {}
        for name, end in zip(("source", "target"), given):
            end = end or Holder.packed(Buffer(name, plan.src.dtype), nothing)
            ends[name] = end.transposed() if style.column_major else end
        return [it.owned(whose) if whose in it.mesh else nothing for it in layouts], ends

    def array_of(tile: Region | None, at: int, whose: int) -> Holder:
        """Return where a rank has its data after `at` steps."""
        (name, stage), (owned, ends) = places[at], shards_of(whose)
        buffer = Buffer(name, plan.src.dtype)
        return ends.get(name) or Holder.packed(buffer, _within(owned[stage], tile))

    (owned, ends), host = shards_of(rank), peers.host if peers else None
    if plan.rounds > 1:  # the indices of all the rounds together could outweigh the scratch
        style = style._replace(gathers=False)
    steps = [
        _RankStep(step, first_step + at, rank, style, host) for at, step in enumerate(plan.steps)
    ]
    for tile in tiles(layouts, plan.tiling) if plan.rounds > 1 else [None]:
        writer = Writer(rank, plan.src.dtype)
        arrays = [
            ends.get(name) or writer.scratch(name, _within(owned[stage], tile))
            for name, stage in places
        ]
        if not steps and source:
            writer.copy(_within(owned[0], tile), ends["target"], ends["source"])
        for at, step in enumerate(steps):
            writer.staged = 0
            before = after = None
            if peers is not None:
                is_last = at == len(steps) - 1 and peers.target_stays
                old_of, new_of = (functools.partial(array_of, tile, at + it) for it in (0, 1))
                before = Sharing(peers.host, old_of, is_last and places[at].buffer == "target")
                after = Sharing(peers.host, new_of, is_last)
            step.write(writer, tile, (arrays[at], arrays[at + 1]), (before, after))
        yield writer.round


def _within(region: Region, tile: Region | None) -> Region:
    return region if tile is None else intersect(region, tile)


@dataclasses.dataclass(frozen=True)
class _Turn:
    """One step in one round, for a rank that is in the meshes both before and after it."""

    writer: Writer
    trader: Trader
    old: Holder
    new: Holder
    had: Region
    has: Region
    tile: Region | None
    old_shared: Sharing | None  # how the host's other ranks have `old`
    new_shared: Sharing | None


class _RankStep:
    """One rank's part in one step. What is the same in every round is worked out once."""

    def __init__(self, step: Step, number: int, rank: int, style: Style, host: Host | None) -> None:
        self._step, self._number, self._rank, self._style = step, number, rank, style
        self._host = host
        ends = step.before, step.layout
        self._ends = [end.owned(rank) if rank in end.mesh else None for end in ends]
        self._members: Sizes = ()  # in coordinate order
        if step.traits.is_grouped and rank in step.before.mesh:
            self._members = group_of(step.before.mesh, step.action.over, rank)
        self._group = self._library_group()
        self._reduced = 0  # elements of an all_reduce that earlier rounds have done
        self._write = self._lowering()
        self._segments = self._routed() if self._write is None else ([], [])

    def _library_group(self) -> Sizes | None:
        """Return the ranks of the step's collective, if it is to be one of the library's.

        All its ranks must decide alike, so only figures of the whole step or group may count.
        """
        step, style = self._step, self._style
        if step.is_local or self._ends == [None, None] or not step.traffic_bytes:
            return None
        if step.traits.is_grouped:
            ranks, size = self._members, len(self._members)
        elif style.free_steps_too:
            ranks, size = step.groups()[0], step.routing.peers() + 1
        else:
            return None
        largest = max(end.largest_size for end in (step.before, step.layout))
        fits = largest * step.layout.dtype.itemsize + step.traffic_bytes <= style.most_bytes
        is_read = self._host is not None and self._host.has_all(ranks)
        wanted = (size >= style.least_group and not is_read) or self._library_reduces()
        return tuple(sorted(ranks)) if fits and wanted else None

    def _library_reduces(self) -> bool:
        """A library stores its partial results in the tensor's type, where float16 may overflow."""
        op, dtype = self._step.reduce, self._step.layout.dtype
        if op is None or not self._members or not self._style.library_reduces(op, dtype):
            return False
        if self._step.kind == "reduce_scatter" and not self._style.library_scatters:
            return False
        grows = op == "avg" or (REDUCTIONS[op].accumulates and len(self._members) > 2)
        return not (grows and has_short_range(dtype))

    def _lowering(self) -> Callable[[_Turn], None] | None:
        """Return what writes the step, or None if it is just the messages of its routing."""
        if self._step.custom or (self._group and self._library_reduces()):
            return self._one_call
        return {
            "slice": self._slice,
            "scale": self._scale,
            "to_partial": self._to_partial,
            "all_gather": self._all_gather,
            "all_reduce": self._all_reduce,
        }.get(self._step.kind)

    def _routed(self) -> tuple[list[Segment], list[Segment]]:
        routing, rank = self._step.routing, self._rank
        outgoing = [] if self._ends[0] is None else routing.outgoing(rank)
        incoming = [] if self._ends[1] is None else routing.incoming(rank)
        return (
            [Segment(m.receiver, routing.piece(m), m.start, m.stop) for m in outgoing],
            [Segment(m.sender, routing.piece(m), m.start, m.stop, m.operand) for m in incoming],
        )

    def write(
        self,
        writer: Writer,
        tile: Region | None,
        arrays: tuple[Holder, Holder],
        shared: tuple[Sharing | None, Sharing | None],
    ) -> None:
        """Add the step's instructions for one tile. Each pair is for before the step and after."""
        trader = Trader(writer, self._style, self._number, self._group)
        had, has = self._ends
        if self._write is None:
            outgoing, incoming = (_tiled(segments, tile) for segments in self._segments)
            trader.trade(*arrays, outgoing, incoming, self._step.reduce, sharing=shared[0])
        elif had is not None and has is not None:
            regions = _within(had, tile), _within(has, tile)
            self._write(_Turn(writer, trader, *arrays, *regions, tile, *shared))

    def _slice(self, turn: _Turn) -> None:
        turn.writer.copy(turn.has, turn.new, turn.old)

    def _scale(self, turn: _Turn) -> None:
        count = group_size(self._step.action.over)
        turn.writer.reduce(turn.has, turn.new, [turn.old], "avg", count)

    def _to_partial(self, turn: _Turn) -> None:
        keeps, value = partial_fill(self._step, self._rank)
        if not keeps or turn.had != turn.has:
            turn.writer.fill(turn.has, turn.new, value)
        if keeps:
            turn.writer.copy(turn.had, turn.new, turn.old)

    def _all_gather(self, turn: _Turn) -> None:
        before = self._step.before
        pieces = {member: _within(before.owned(member), turn.tile) for member in self._members}
        turn.trader.gather(turn.old, turn.new, pieces, turn.old_shared)

    def _all_reduce(self, turn: _Turn) -> None:
        """Reduce one share of the flattened shard, and then swap it for the others' shares."""
        writer, shard = turn.writer, turn.has
        if not (size := region_size(shard)):
            return
        shares = self._shares(size)
        if self._host is not None and self._host.has_all(self._members):
            self._all_reduce_on_host(turn, shares)
            return
        source, result, gathered = turn.old.flat(shard), turn.new.flat(shard), turn.new
        if result is None:
            gathered, result = writer.stage_piece(shard)
        line: Region = (((0, size),),)
        old = new = Holder.packed(result.buffer, line, result.offset)
        if source is None:
            writer.copy(shard, gathered, turn.old)
        else:
            old = Holder.packed(source.buffer, line, source.offset)
        shared = _as_lines(shard, turn.old_shared, turn.new_shared)
        all_reduce(turn.trader, old, new, shares, self._step.reduce, shared)
        writer.copy(shard, turn.new, gathered)

    def _all_reduce_on_host(self, turn: _Turn, shares: dict[int, Region]) -> None:
        """Do the same with each share as a few boxes, so that no shard needs to be flattened."""
        rank, trade, mark = self._rank, turn.trader.trade, turn.writer.staged
        if self._both_add_all(turn):
            mine = [Segment.whole(peer, turn.has) for peer in shares if peer != rank]
            both = [Segment.whole(member, turn.has, at) for at, member in enumerate(shares)]
            trade(turn.old, turn.new, mine, both, self._step.reduce, sharing=turn.old_shared)
            return
        boxes = {member: list(flat_range(turn.has, *run)) for member, ((run,),) in shares.items()}
        others = [Segment.whole(to, box) for to in boxes if to != rank for box in boxes[to]]
        own = [Segment.whole(of, box, at) for at, of in enumerate(boxes) for box in boxes[rank]]
        trade(turn.old, turn.new, others, own, self._step.reduce, sharing=turn.old_shared)
        turn.writer.staged = mark
        reduced = [
            Segment.whole(segment.peer, segment.piece) for segment in own if segment.peer != rank
        ]
        trade(turn.new, turn.new, reduced, others, sharing=turn.new_shared)

    def _both_add_all(self, turn: _Turn) -> bool:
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

    def _shares(self, size: int) -> dict[int, Region]:
        """Share out this round's elements, so that all rounds add up to the plan's even shares.

        With 3 members, a first round of 4 elements is cut 2, 1, 1, and a second 1, 2, 1.
        """
        count, done = len(self._members), self._reduced
        self._reduced += size
        lengths = {
            member: (done + size + count - 1 - index) // count - (done + count - 1 - index) // count
            for index, member in enumerate(self._members)
        }
        order = self._group or self._members
        stops = dict(zip(order, itertools.accumulate([lengths[member] for member in order])))
        return {m: (((stops[m] - length, stops[m]),),) for m, length in lengths.items()}

    def _one_call(self, turn: _Turn) -> None:
        """Hand the whole step to a custom function, or to the library's own reduction."""
        step, ranks = self._step, self._members if self._step.custom else self._group
        assert ranks is not None
        sent, received = [turn.had], [turn.has]
        if step.traits.scatters:
            sent = [intersect(turn.had, step.layout.owned(member)) for member in ranks]
        if step.traits.gathers:
            received = [intersect(step.before.owned(member), turn.has) for member in ranks]
        if not region_size(turn.had):
            return
        divides = step.reduce == "avg" and not step.custom  # not every library can average
        in_place = step.traits.returns and not step.custom
        op = "sum" if divides else step.reduce
        call = Call(self._number, step.kind, ranks, op=op, in_place=in_place, custom=step.custom)
        turn.trader.slotted(call, turn.old, turn.new, sent, received)
        if divides:
            turn.writer.reduce(turn.has, turn.new, [turn.new], "avg", len(ranks))


def _as_lines(
    shard: Region, old: Sharing | None, new: Sharing | None
) -> tuple[Sharing | None, Sharing | None]:
    """Restate where other ranks have a shard as the flat arrays that `_all_reduce` makes of it.

    A rank whose input has gaps first copies it into its result. If that has gaps too, the rank
    works in staging, which no other can read.
    """
    if old is None or new is None:
        return None, None

    def line_in(sharing: Sharing, peer: int) -> Holder | None:
        holder = sharing.array_of(peer)
        flat = holder.flat(shard) if holder else None
        return flat and Holder.packed(flat.buffer, (((0, flat.size),),), flat.offset)

    return (
        Sharing(old.host, lambda peer: line_in(old, peer) or line_in(new, peer)),
        new._replace(array_of=lambda peer: line_in(new, peer)),
    )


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


def _tiled(segments: Sequence[Segment], tile: Region | None) -> Sequence[Segment]:
    """Return the segments that reach into a tile, cut down to it."""
    if tile is None:
        return segments
    found = []
    for peer, whole, start, stop, operand in segments:
        piece = intersect(whole, tile)
        if stop - start == region_size(whole):
            stop = region_size(piece)
        else:
            start, stop = (elements_before(whole, end, piece) for end in (start, stop))
        if start < stop:
            found.append(Segment(peer, piece, start, stop, operand))
    return found
